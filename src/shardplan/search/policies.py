"""Hand-written checkpointing policies, and the removal of fates that achieve nothing."""

from collections import Counter
from dataclasses import replace

from shardplan.cost.model import CostModel
from shardplan.cost.segment import segment_cost
from shardplan.program.decisions import THE_OP, ActivationPolicy, Decisions, Place
from shardplan.program.lower import Body, Compute, Instruction, LoweredSegment, lower
from shardplan.program.wiring import training_wiring
from shardplan.sharding.factored import Factored
from shardplan.sharding.registry import has_trait


def block_kinds(factored: Factored) -> set[int]:
    """The kinds of segment that a policy applies to: the repeated ones, or all if none is."""
    counts = Counter(segment.kind for segment in factored.segments)
    return {kind for kind, count in counts.items() if count > 1} or set(counts)


def always_kept(factored: Factored, policy: str) -> set[int]:
    """The nodes that are never recomputed: those that a later segment reads and, under the
    selective policy, attention and every other matmul."""
    graph, kept = factored.graph, set[int]()
    for each in training_wiring(factored):
        for value in each.outputs:
            while (node := graph.producer(value)) and node.op.view:
                value = node.inputs[0]
            kept.add(graph.producers.get(value, -1))
        if policy == "selective":
            heavy = [index for index in each.nodes if factored.signatures[index].rule.heavy]
            attention = [index for index in heavy if has_trait(graph.nodes[index].op, "attention")]
            kept.update(attention, [index for index in heavy if index not in attention][::2])
    return kept


def policy_fates(
    decisions: Decisions, cost_model: CostModel, policy: str
) -> list[dict[Place, ActivationPolicy]]:
    """For each block in order, what the policy recomputes in it."""
    factored = decisions.factored
    kinds, kept = block_kinds(factored), always_kept(factored, policy)
    stages = [
        stage for stage in lower(replace(decisions, policies={})).segments if stage.kind in kinds
    ]
    needed: dict[Body, list[Instruction]] = {}
    blocks = []
    for stage in stages if policy != "none" else ():
        start = stage.nodes.start
        if stage.body not in needed:
            wanted = {
                each
                for each in stage.body.instructions
                if _has_own_fate(each)
                and (each.place[1] != THE_OP or start + each.place[0] not in kept)
            }
            needed[stage.body] = _worth_replaying(stage.body, wanted, cost_model)
        blocks.append({_place(stage, each): "recompute" for each in needed[stage.body]})
    return blocks  # type: ignore[return-value]


def tidy(decisions: Decisions, cost_model: CostModel) -> Decisions:
    """Drop each recomputation that backward does not need, and each fate of nothing."""
    fates: dict[Place, ActivationPolicy] = {}
    needed: dict[Body, list[Instruction]] = {}
    for stage in lower(decisions).segments:
        own = [each for each in stage.body.instructions if _has_own_fate(each)]
        if stage.body not in needed:
            wanted = {each for each in own if each.policy == "recompute"}
            needed[stage.body] = _worth_replaying(stage.body, wanted, cost_model)
        fates.update({_place(stage, each): "recompute" for each in needed[stage.body]})
        fates.update({_place(stage, each): "offload" for each in own if each.policy == "offload"})
    return replace(decisions, policies=fates)


def _worth_replaying(
    body: Body, wanted: set[Instruction], cost_model: CostModel
) -> list[Instruction]:
    cost = segment_cost(body, cost_model)
    read: set[int] = set()
    worthy = []
    for each in reversed(body.instructions):
        feeds = not read.isdisjoint(each.outputs)
        if each in wanted and (feeds or not cost.needed.isdisjoint(cost.made[each])):
            worthy.append(each)
            read.update(each.inputs)
        elif feeds and not _has_own_fate(each):
            read.update(each.inputs)
    return worthy


def _has_own_fate(instruction: Instruction) -> bool:
    if isinstance(instruction, Compute):
        return not instruction.strategy.signature.op.view
    return instruction.place[1] >= 0


def _place(stage: LoweredSegment, instruction: Instruction) -> Place:
    return stage.nodes.start + instruction.place[0], instruction.place[1]
