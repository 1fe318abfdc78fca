"""LoRA adapters on the seven projections, behind sglang's own flags and routes."""
