"""Makes a training graph return its loss, or each token's score, in place of the model's outputs.

Neither needs the logits as a result, so a plan's chunked loss stays chunked.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

from shardplan.ir.graph import TensorType
from shardplan.program.chunking import CLASS_TERMS, HEAD_TERMS
from shardplan.program.decisions import Decisions
from shardplan.sharding.factored import Factorings

_STATISTICS = 8
"""The rows of `kernels.token_statistics`."""


def for_loss_alone(decisions: Decisions) -> Decisions:
    factored = copy.copy(decisions.factored)
    factored.graph = replace(factored.graph, outputs=(factored.graph.loss or 0,))
    return replace(decisions, factored=factored)


def for_token_scores(decisions: Decisions, others: Sequence[int]) -> Decisions | None:
    """The outputs become the loss; the terms, statistics and targets of the one cross-entropy in
    it; and `others`. None if there is no such cross-entropy."""
    old, graph = decisions.factored, decisions.factored.graph
    found = [i for i in old.training_nodes if graph.nodes[i].op.name in (CLASS_TERMS, HEAD_TERMS)]
    if len(found) != 1 or graph.loss is None:
        return None
    nodes, node = list(graph.nodes), graph.nodes[found[0]]
    kind = TensorType((_STATISTICS, *node.op.outputs[0].shape[1:]), "float64")
    args = {**node.op.args, "with_statistics": True}
    results = node.outputs[0], len(graph.types)
    op = replace(node.op, args=args, outputs=(*node.op.outputs, kind))
    nodes[found[0]] = replace(node, op=op, outputs=results)
    outputs = graph.loss, *results, node.inputs[args["target"].index], *others
    graph = replace(graph, types=[*graph.types, kind], nodes=nodes, outputs=outputs)
    factored = Factorings(graph, old.batched).on(decisions.mesh)
    vars(factored).update(segments=old.segments)
    pairs = zip(factored.signatures, decisions.strategies, strict=True)
    strategies = [signature.strategy(dict(enumerate(each.splits))) for signature, each in pairs]
    return replace(decisions, factored=factored, strategies=strategies)
