"""What the HTTP process, or `sglang.Engine`, does with a request before the scheduler gets it.

sglang hands many values on unchecked, where they end the scheduler or wait for ever. A check
raises `ValueError`, which is HTTP 400.

Drop when: sglang validates these values itself, and answers a failed control message.
"""
