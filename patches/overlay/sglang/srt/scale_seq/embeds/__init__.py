"""Prompts that arrive as `input_embeds`: for each token, its n rows side by side."""
