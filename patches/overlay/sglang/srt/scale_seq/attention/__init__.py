"""Attention over wide slots, with one backend for each kernel library.

sglang's backends assume one KV row a slot and one query a decoding request. Its Triton extend
kernel neither splits long keys nor packs grouped heads, so it cannot decode n rows quickly.

Drop when: sglang's backends take the rows of a token as a parameter, and cascade in graphs.
"""
