"""Weight updates and releases of memory, with one state of the weights that every request asks.

sglang's updater copies as it reads, so a bad tensor leaves a mix of old and new weights. It also
answers from whatever a resume maps, whether or not the weights were sent again.

Drop when: sglang judges an update on every rank before it copies, and tracks missing weights.
"""
