"""Runs one rank's schedule: the executor, and what its actions do."""
