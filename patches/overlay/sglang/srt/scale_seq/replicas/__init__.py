"""Weight updates and adapters for every replica of `--dp-size`.

Drop when: sglang's routes for them take more than one replica.
"""
