"""An optimizer's state as a checkpoint keeps it: by parameter name, so that any plan can load it.

A description has the optimizer's `kind` and `groups`, and three tables by parameter and state key.
`sharded` and `replicated` have the dtypes of tensors that go with the checkpoint's other tensors.
`whole` has the values of the rest, such as step counts.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardplan.compat.torch_private import shard_of, sharded_like
from shardplan.errors import InputError
from shardplan.runtime.model import ShardedModel
from shardplan.runtime.optim.optimizers import check_optimizer
from shardplan.runtime.optim.state_offload import is_offloaded, to_host
from shardplan.trace.trees import map_tree, tree_leaves

Description = dict[str, Any]
_TABLES = ("whole", "sharded", "replicated")


def describe(
    optimizer: Optimizer, index: int, model: nn.Module, tensors: dict[str, Tensor]
) -> Description:
    """Add the optimizer's tensors to `tensors`, and return the rest."""
    groups = _named_groups(optimizer, model)
    tables: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}
    for name, parameter in _flat(groups).items():
        whole, sharded, replicated = (tables[table].setdefault(name, {}) for table in _TABLES)
        for key, value in optimizer.state.get(parameter, {}).items():
            if tree_leaves(value, DTensor):
                if not isinstance(value, DTensor) or value.shape != parameter.shape:
                    raise InputError(f"The optimizer's {key} is not one tensor shaped like {name}.")
                tensors[_key(index, name, key)] = _summed(value, parameter)
                sharded[key] = value.dtype
            elif isinstance(value, Tensor) and value.dim():
                tensors[_key(index, name, key)] = value.detach()
                replicated[key] = value.dtype
            else:
                whole[key] = value
    settings = _with_names(optimizer.param_groups, groups)
    description = {"kind": type(optimizer).__name__, "groups": settings, **tables}
    # Unpickling another rank's GPU tensor would open a CUDA context on that rank's GPU.
    return map_tree(description, Tensor, lambda _, tensor: tensor.detach().cpu())


def merged(stages: Sequence[Description]) -> Description:
    """One optimizer's description, from each pipeline stage's."""
    if len({(each["kind"], len(each["groups"])) for each in stages}) > 1:
        raise InputError(
            "The pipeline stages' optimizers differ in kind or in their number of parameter "
            "groups. Build the same groups on every rank, even those that stay empty."
        )
    groups = [
        {**alike[0], "params": list({name: 0 for group in alike for name in group["params"]})}
        for alike in zip(*(each["groups"] for each in stages), strict=True)
    ]
    tables = {
        table: {name: state for each in stages for name, state in each[table].items()}
        for table in _TABLES
    }
    return {"kind": stages[0]["kind"], "groups": groups, **tables}


class PendingState:
    """A saved state that fits an optimizer. It changes nothing until it is loaded."""

    def __init__(
        self, optimizer: Optimizer, index: int, saved: Description, model: ShardedModel
    ) -> None:
        self._optimizer, self._index, self._saved = optimizer, index, saved
        self._groups = _named_groups(optimizer, model)
        self._states: dict[str, dict[str, Any]] = {}
        kind, absent = type(optimizer).__name__, model._shardplan.absent.names
        if kind != saved["kind"]:
            raise InputError(
                f"The checkpoint holds the state of {saved['kind']}, not of {kind}. Leave the "
                "optimizer out to load the weights alone."
            )
        if list(map(set, self._groups)) != [set(g["params"]) - absent for g in saved["groups"]]:
            raise InputError(
                "The optimizer's parameter groups are not the checkpoint's. Group the parameters "
                "as the saved run did, or leave the optimizer out to load the weights alone."
            )

    def tensors_to_fill(self, stored: dict[str, Any]) -> dict[str, Tensor]:
        """`stored` has the size of each tensor in the checkpoint."""
        tensors = {}
        for name, parameter in _flat(self._groups).items():
            state = self._states[name] = dict(self._saved["whole"][name])
            sharded = self._saved["sharded"][name]
            replicated = self._saved.get("replicated", {}).get(name, {})
            for key, dtype in (sharded | replicated).items():
                shape = stored[_key(self._index, name, key)].size
                # A second copy of the state would not fit in the plan's memory.
                tensor = self._optimizer.state.get(parameter, {}).get(key)
                if not _can_hold(tensor, shape, dtype, parameter if key in sharded else None):
                    if key in sharded:
                        tensor = torch.empty_like(parameter.detach(), dtype=dtype)
                    else:
                        tensor = torch.empty(shape, dtype=dtype, device=parameter.device)
                state[key] = tensors[_key(self._index, name, key)] = to_host(parameter, tensor)
        return tensors

    def load(self) -> None:
        """Call it once the tensors are filled."""
        # load_state_dict would bring all offloaded state to the device, so that goes around it.
        resident = {
            name: {key: value for key, value in state.items() if not is_offloaded(value)}
            for name, state in self._states.items()
            if state
        }
        settings = _with_names(self._saved["groups"], self._groups)
        self._optimizer.load_state_dict({"state": resident, "param_groups": settings})
        for name, parameter in _flat(self._groups).items():
            for key, value in self._states[name].items():
                if is_offloaded(value):
                    self._optimizer.state[parameter][key] = value


def _key(index: int, name: str, key: str) -> str:
    return f"optimizer{index}.{name}.{key}"


def _summed(state: Any, parameter: Any) -> Tensor:
    if any(placement.is_partial() for placement in state.placements):
        return state.detach().redistribute(placements=parameter.placements)
    # Offloaded state has a shard on the host inside a DTensor on the GPU, which `detach` refuses.
    return sharded_like(state, shard_of(state).detach())


def _can_hold(tensor: Any, shape: torch.Size, dtype: torch.dtype, laid_out_like: Any) -> bool:
    return (
        isinstance(tensor, Tensor)
        and (tensor.shape, tensor.dtype) == (shape, dtype)
        and getattr(tensor, "placements", None) == getattr(laid_out_like, "placements", None)
    )


def _named_groups(optimizer: Optimizer, model: nn.Module) -> list[dict[str, Tensor]]:
    check_optimizer(optimizer)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise InputError(
            "The optimizer holds a parameter that is not this model's. Give that one an optimizer "
            "of its own, and pass its state in extra."
        )
    return [{names[id(parameter)]: parameter for parameter in group} for group in groups]


def _flat(groups: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: parameter for group in groups for name, parameter in group.items()}


def _with_names(
    settings: list[dict[str, Any]], groups: list[dict[str, Tensor]]
) -> list[dict[str, Any]]:
    return [{**each, "params": list(names)} for each, names in zip(settings, groups, strict=True)]
