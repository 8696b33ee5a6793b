"""Describes and compares plans. It imports neither torch nor the model's code, and never prints."""
