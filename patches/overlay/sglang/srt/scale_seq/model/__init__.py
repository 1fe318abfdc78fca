"""The model's parts, which work in rows.

They are built from sglang's linear layers and norms, not from its Qwen3, whose layers assume one
row a token and change with every release.
"""
