"""Chooses a plan."""
