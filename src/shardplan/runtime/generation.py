"""`generate` on a sharded model: slow, and the same as on the plain one.

Ranks may have different prompts, and finish at different times. So they take turns: one rank runs
the model's own decoding loop, and sends the inputs of each forward pass to all the others, which
run it too. There is no key-value cache, so each new token costs a pass over the whole text.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError, ShardplanError
from shardplan.hf.generation import decoding_loop, draws_samples
from shardplan.runtime.distributed.agreement import gathered, meet
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.engine import ANY_ROWS, Engine
from shardplan.runtime.forward_call import ForwardCall
from shardplan.trace.trees import map_tree, tree_leaves

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class _End(NamedTuple):
    result: Any
    failure: str | None


@torch.compiler.disable
@torch.no_grad()
def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every rank calls this, each with prompts of its own or all with the same."""
    engine: Engine = model._shardplan
    ranks, own = engine.ranks, None
    meet(ranks, "generate")
    requests = gathered(ranks, _request(model, args, kwargs))
    for leader in sorted(set(map(requests.index, requests))):
        if leader == dist.get_rank():
            own = _lead(model, args, kwargs)
        else:
            result = _follow(engine, leader)
            if requests[leader] == requests[dist.get_rank()]:
                given = tree_leaves((args, kwargs), Tensor).values()
                own = _on(next((each.device for each in given), ranks.device), result)
    return own


def _request(model: Any, args: Any, kwargs: Mapping[str, Any]) -> tuple[int | None, str]:
    """Equal for ranks that should get the same result, and so share a turn."""
    text = repr(map_tree((args, kwargs), Tensor, lambda _, tensor: tensor.tolist()))
    # Objects such as logits processors cannot be compared, and may differ between data ranks.
    may_differ = bool(_ADDRESS.search(text)) or draws_samples(model, kwargs)
    return model.data_shard.rank if may_differ else None, _ADDRESS.sub("", text)


def _lead(model: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    engine, leader = model._shardplan, dist.get_rank()

    def forward(*positional: Any, **named: Any) -> Any:
        given = model._by_keyword(positional, named)
        _broadcast(engine.ranks, leader, given)
        return _forward(engine, given)

    try:
        result = decoding_loop(model, forward)(*args, **kwargs)
    except Exception as error:
        _broadcast(engine.ranks, leader, _End(None, f"{type(error).__name__}: {error}"))
        raise
    _broadcast(engine.ranks, leader, _End(result, None))
    return result


def _follow(engine: Engine, leader: int) -> Any:
    while not isinstance(message := _broadcast(engine.ranks, leader, None), _End):
        try:
            _forward(engine, message)
        except ShardplanError:
            continue  # All ranks have this error, and the leader will end the turn with it.
    if message.failure:
        raise InputError(f"generate failed on rank {leader}. {message.failure}")
    return message.result


def _forward(engine: Engine, given: Mapping[str, Any]) -> Any:
    """Every data rank runs all the rows, so no logits have to travel."""
    with torch.random.fork_rng(devices=[]):  # A call draws a seed, which sampling must not notice.
        batch = engine.agree(given, ANY_ROWS, is_strict=False)
    engine.memory.check_length(batch.lengths)
    return ForwardCall(engine, batch, engine.traces.for_outputs).outputs()


def _broadcast(ranks: Ranks, leader: int, message: Any) -> Any:
    if ranks.world_size == 1:
        return message
    box = [_on(torch.device("cpu"), message)]
    dist.broadcast_object_list(box, src=leader, group=ranks.host_group)
    return box[0]


def _on(device: torch.device, tree: Any) -> Any:
    return map_tree(tree, Tensor, lambda _, tensor: tensor.to(device))
