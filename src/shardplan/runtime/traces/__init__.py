"""Picks the trace that serves a call, and traces again when none does."""
