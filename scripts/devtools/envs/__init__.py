"""The environments under .venvs/, and the pins from which they are made."""
