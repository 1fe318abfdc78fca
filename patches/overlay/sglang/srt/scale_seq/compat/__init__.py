"""What differs between releases of sglang, under names that do not move.

Drop when: all supported releases agree on these names.
"""
