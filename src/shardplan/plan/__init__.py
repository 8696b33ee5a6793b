"""The plan file: its fields, and how it is read and written."""

from shardplan.plan.io import dumps, loads, read_plan, write_plan
from shardplan.plan.model import FORMAT_VERSION, Plan

__all__ = ["FORMAT_VERSION", "Plan", "dumps", "loads", "read_plan", "write_plan"]
