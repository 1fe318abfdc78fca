"""The model's parts, which work in rows."""
