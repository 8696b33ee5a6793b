"""Makes a sharded model's `state_dict` whole when it is saved, and loaded by all ranks or none.

A `ShardedTensor` is pickled whole and can be copied into from a whole tensor. What is left is that
a pipeline stage has only some of the parameters, and that copying shards needs no other rank.
"""

import copy
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.compat.dtensor import replace_state_dict, spec_of
from shardplan.runtime.distributed.agreement import gathered, together
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.tensors.sharded_tensor import ShardedTensor, adopted, read_whole
from shardplan.runtime.tensors.shards import meet_all


def guard_state_dicts(model: nn.Module, absent: Collection[str], ranks: Ranks) -> None:
    """`absent` names the parameters that only other pipeline stages hold."""
    model.register_load_state_dict_pre_hook(partial(_before_load, absent, ranks))
    if ranks.pipeline_degree > 1:
        replace_state_dict(model, partial(StageState.of, ranks))


def _before_load(
    absent: Collection[str], ranks: Ranks, model: nn.Module, state: Any, prefix: str, *_: Any
) -> None:
    parameters = dict(model.named_parameters(prefix.removesuffix("."), remove_duplicate=False))
    others = {prefix + name for name in absent}
    if state and not state.keys() & (parameters.keys() | others):
        return
    meet_all(ranks, "load_state_dict", "load_state_dict")
    for name in others:
        state.pop(name, None)
    with together(ranks):
        for name, parameter in parameters.items():
            if type(state.get(name)) is DTensor and isinstance(parameter, ShardedTensor):
                state[name] = adopted(state[name], spec_of(parameter))


class StageState(OrderedDict[str, Any]):
    """One pipeline stage's `state_dict`. It is pickled with the entries of all stages."""

    _ranks: Ranks

    @classmethod
    def of(cls, ranks: Ranks, state: Any) -> "StageState":
        own = cls(state)
        vars(own).update(getattr(state, "__dict__", {}), _ranks=ranks)
        return own

    def copy(self) -> "StageState":
        return StageState.of(self._ranks, self)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "StageState":
        copied = self.copy()
        copied.update({name: copy.deepcopy(value, memo) for name, value in self.items()})
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        ranks = self._ranks
        meet_all(ranks, "torch.save of a state_dict", "torch.save or pickle on a state_dict")
        own = {name: _whole(value) for name, value in self.items()}
        whole: OrderedDict[str, Any] = OrderedDict()
        for entries in gathered(ranks, {} if any(ranks.position.coordinates) else own):
            whole.update(entries)
        vars(whole).update({key: value for key, value in vars(self).items() if key != "_ranks"})
        return whole.__reduce_ex__(protocol)


def _whole(value: Any) -> Any:
    if isinstance(value, ShardedTensor):
        return read_whole(value, "torch.save or pickle").detach().cpu()
    return value
