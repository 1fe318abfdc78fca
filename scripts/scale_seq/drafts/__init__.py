"""`scale-seq draft`: the model answers prompts, and an EAGLE3 draft learns from its states."""
