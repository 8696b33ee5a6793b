"""Attention, with masks and grouped heads."""

from dataclasses import replace

from shardplan.graph.ir import Op
from shardplan.graph.sizes import quotient
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Call, Rule, Shard, Term, rule
from shardplan.spmd.rules.terms import skipped_when_empty


@register("scaled_dot_product_attention")
def attention(op: Op) -> Rule | None:
    query, key, value = (op.shape(name) for name in ("query", "key", "value"))
    if not op.args["enable_gqa"] or query[-3] == key[-3] == value[-3]:
        found = rule(op, _terms(op, [], []), heavy=True)
        # Given empty keys, the kernel does not broadcast the queries to them.
        return found if query[:-1] == op.outputs[0].shape[:-1] else skipped_when_empty(op, found)
    group = quotient(query[-3], key[-3])
    if key[-3] != value[-3] or group is None:
        return None

    def with_own_key_heads(shard: Shard) -> Call:
        if not shard.is_split("h"):
            return op.name, op.args
        args = {name: value for name, value in op.args.items() if name != "enable_gqa"}
        return "shardplan.attend_with_heads", {**args, "start": shard.start("h"), "group": group}

    # With fewer key heads than ranks, each rank takes some query heads and picks their keys.
    by_query_head = rule(
        op, _terms(op, ["h"], ["_"]), contiguous=["h"], rewrite=with_own_key_heads, heavy=True
    )
    if key[-3] == 1:
        return rule(op, _terms(op, ["h"], ["_"]), heavy=True)
    by_group = rule(op, _terms(op, [("kv", "group")], ["kv"]), heavy=True)
    return replace(by_group, fallback=("kv", by_query_head))


def _terms(op: Op, query_heads: Term, key_heads: Term) -> tuple[list[Term], list[Term]]:
    # A causal mask is laid from each shard's corner, so the queries must then stay together.
    query = ["...", *query_heads, "_" if op.args["is_causal"] else "q", "_"]
    key = ["...", *key_heads, "_", "_"]
    mask_rank = len(op.shape("attn_mask")) if op.is_tensor("attn_mask") else 0
    mask = query if mask_rank >= len(query) - 1 else query[len(query) - mask_rank :]
    return [query, key, key, mask], [query]
