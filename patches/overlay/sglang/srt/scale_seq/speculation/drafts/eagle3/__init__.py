"""EAGLE3: one Llama layer, over the target's states at a position and the token after it.

It reads the last row of each token, and embeds tokens with the first stream's table.
"""
