"""Prompts take turns with the streams that are decoding, so that none of them freezes."""
