"""A sharded model's and optimizer's state dicts as the unsharded ones would be, on rank 0."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardplan.checkpoint.writer import gathered_on_first
from shardplan.compat.dtensor import spec_of
from shardplan.errors import InputError
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.optim.state_offload import to_host
from shardplan.runtime.optim.stepping import NEED_WHOLE_TENSORS
from shardplan.runtime.tensors.sharded_tensor import ShardedTensor, read_whole, sharded
from shardplan.trace.trees import map_tree


def whole_on_first(ranks: Ranks, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of all pipeline stages, with whole tensors on the host. Every rank calls this."""
    leads_stage, own = not any(ranks.position.coordinates), {}
    for name, value in entries.items():
        whole = map_tree(value, Tensor, _whole)
        if leads_stage:
            own[name] = whole
    if ranks.pipeline_degree == 1:
        return own
    return {name: value for part in gathered_on_first(ranks, own) for name, value in part.items()}


def _whole(_: str, tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        tensor = read_whole(tensor, "saving a checkpoint")
    return tensor.detach().cpu()


def whole_optimizer_state(
    ranks: Ranks, optimizer: Optimizer, names: Mapping[Tensor, str], order: Sequence[str]
) -> dict[str, Any]:
    """`order` has the names of all stages' parameters. A group lists its own in `param_names`."""
    own = {
        names[parameter]: (number, optimizer.state.get(parameter, {}))
        for number, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
    }
    found = whole_on_first(ranks, own)
    if ranks.pipeline_degree > 1:
        found = {name: found[name] for name in order if name in found}
    groups = [{**group, "params": [], "param_names": []} for group in optimizer.param_groups]
    states = {}
    for index, name in enumerate(sorted(found, key=lambda name: found[name][0])):
        number, state = found[name]
        groups[number]["params"].append(index)
        groups[number]["param_names"].append(name)
        if state:
            states[index] = state
    return {"state": states, "param_groups": groups}


def load_optimizer_state(
    optimizer: Optimizer, saved: Mapping[str, Any], names: Mapping[Tensor, str]
) -> None:
    """Each rank takes its shards of its own parameters' state, one tensor at a time."""
    groups, large = [], []
    small: dict[int, dict[str, Any]] = {}
    for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        own = [names[parameter] for parameter in group["params"]]
        listed = theirs.get("param_names", own)
        if len(listed) != len(theirs["params"]) or not set(own) <= set(listed):
            raise InputError(
                "The checkpoint's optimizer has other parameters than this one. If a plain run "
                "wrote it, resume it under a plan without pipeline stages first."
            )
        index_of = dict(zip(listed, theirs["params"], strict=True))
        groups.append({**theirs, "params": [index_of[name] for name in own]})
        groups[-1].pop("param_names", None)
        for name, parameter in zip(own, group["params"], strict=True):
            for key, value in saved["state"].get(index_of[name], {}).items():
                if _is_sharded_like(value, parameter, optimizer):
                    large.append((parameter, key, value))
                else:
                    small.setdefault(index_of[name], {})[key] = value
    optimizer.load_state_dict({"state": small, "param_groups": groups})
    for parameter, key, value in large:
        shard = sharded(value.to(parameter.device, parameter.dtype), spec_of(parameter))
        optimizer.state[parameter][key] = to_host(parameter, shard)


def _is_sharded_like(value: Any, parameter: Tensor, optimizer: Optimizer) -> bool:
    if not isinstance(parameter, ShardedTensor) or isinstance(optimizer, NEED_WHOLE_TENSORS):
        return False
    return isinstance(value, Tensor) and value.dim() > 0 and value.shape == parameter.shape
