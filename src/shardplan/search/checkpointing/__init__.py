"""Recomputation by rule: the usual policies, and nested checkpoints."""
