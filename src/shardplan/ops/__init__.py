"""Work on single ops: infer their layouts, give them rules, and check a rule by running it."""

from shardplan.ops.check import check_rule
from shardplan.ops.compare import WrongRuleError
from shardplan.ops.custom import register_rule
from shardplan.ops.infer import TensorSpec, infer_sharding

__all__ = ["TensorSpec", "WrongRuleError", "check_rule", "infer_sharding", "register_rule"]
