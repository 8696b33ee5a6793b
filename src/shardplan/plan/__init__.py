"""The plan file: its fields, and how it is read and written."""

from shardplan.plan.io import dumps, loads, read_plan, write_plan
from shardplan.plan.model import Plan
from shardplan.plan.versions import FORMAT_VERSION

__all__ = ["FORMAT_VERSION", "Plan", "dumps", "loads", "read_plan", "write_plan"]
