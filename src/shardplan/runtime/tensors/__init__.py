"""Sharded parameters as a script sees them, which behave as the whole tensors would."""
