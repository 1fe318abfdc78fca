"""LoRA adapters, on one server that these modules share."""
