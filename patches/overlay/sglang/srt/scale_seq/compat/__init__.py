"""What differs between releases of sglang, under names that do not move."""
