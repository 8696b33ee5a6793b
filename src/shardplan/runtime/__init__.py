"""Runs a plan on real ranks."""
