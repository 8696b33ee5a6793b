"""Compares plans, and gates on what got worse."""
