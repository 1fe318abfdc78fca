"""Prefill and decode servers, paired only if their slots are alike.

A transfer copies raw slots. With another n or TP size it would silently misplace rows.

Drop when: sglang compares slot layouts at bootstrap, and can split a slot of n rows by heads.
"""
