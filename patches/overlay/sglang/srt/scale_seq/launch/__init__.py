"""Defaults, budgets and refused flags."""
