"""Runs a plan inside other people's trainers. Each module imports its trainer, so none is loaded
until it is used."""
