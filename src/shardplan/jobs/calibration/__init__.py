"""Measures the ranks of a running job into a cluster file."""
