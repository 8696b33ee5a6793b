"""The traced model, as data."""
