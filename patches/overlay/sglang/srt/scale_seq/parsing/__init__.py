"""Streamed replies are parsed by the rules for whole replies, so that they add up to the same.

sglang has a second parser for streams. It expects one token a chunk and loses text when a step
gives several, and it treats white space and unfinished calls differently.

Drop when: sglang's streamed and whole replies agree, however the text is cut into chunks.
"""
