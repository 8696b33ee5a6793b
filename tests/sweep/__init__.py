"""Runs every strategy of every rule on torch's own sample inputs: `make sweep`."""
