"""Weights on their way in and out: materializing, saving, loading and exporting."""
