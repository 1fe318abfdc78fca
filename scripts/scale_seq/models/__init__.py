"""Making, sizing and checking checkpoints."""
