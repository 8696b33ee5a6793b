"""Relates a model that a script has changed since `apply` to the one that was planned."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from shardplan.compat.modules import forward_hook_tables
from shardplan.errors import InputError
from shardplan.ir.graph import Graph


class PlannedMembers:
    """A model's modules, parameters and hooks as they were when it was sharded."""

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self._model, self._graph = model, graph
        self.parameters = dict(model.named_parameters())
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._paths = {module: path for path, module in model.named_modules()}
        self._hooks = {key for _, table in self._hook_tables() for key in table}

    def refuse_new_parameters(self) -> None:
        for name, parameter in self._model.named_parameters():
            if id(parameter) not in self._names:
                raise InputError(
                    f"The parameter {name} was added or replaced after shardplan.apply, so it is "
                    "not sharded. Do not wrap the model in FSDP. Add adapters or layers before "
                    "apply, and in model.transform; to set a weight's values, use copy_."
                )

    def under_planned_names(self, graph: Graph) -> Graph:
        """Wrapping or moving a module changes its path, by which the plan knows it."""
        paths = {path: self._paths.get(each, path) for path, each in self._model.named_modules()}
        nodes = [
            node if paths[node.module] == node.module else replace(node, module=paths[node.module])
            for node in graph.nodes
        ]
        present = {
            self._names[id(parameter)]: graph.parameters[name]
            for name, parameter in self._model.named_parameters()
        }
        types, parameters = list(graph.types), {}
        for name, value in self._graph.parameters.items():
            parameters[name] = present.get(name, len(types))
            if name not in present:
                # The parameters of a module that was taken out are merely unused.
                types.append(self._graph.types[value])
        return replace(graph, types=types, nodes=nodes, parameters=parameters)

    @contextmanager
    def refusing_idle_hooks(self) -> Iterator[None]:
        """Around a trace. A new hook that returns a value becomes part of the graph. One that only
        looks on would run in the trace, and never again."""
        added = [
            (path, table, key, hook)
            for path, table in self._hook_tables()
            for key, hook in table.items()
            if key not in self._hooks
        ]
        for path, table, key, hook in added:
            table[key] = partial(_call_hook, path, hook)
        try:
            yield
        finally:
            for _, table, key, hook in added:
                table[key] = hook
            # transformers adds hooks of its own when first asked for hidden states.
            now = {key for _, table in self._hook_tables() for key in table}
            self._hooks |= now - {key for _, _, key, _ in added}

    def _hook_tables(self) -> Iterator[tuple[str, dict[int, Any]]]:
        for path, module in self._model.named_modules():
            for table in forward_hook_tables(module):
                yield path, table


def _call_hook(path: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    problem = (
        f"A hook on {path or 'the model'} was added after shardplan.apply and returns nothing. A "
        "sharded step runs no Python, so it would never be called. Have forward return the "
        "tensors that you need, or have the hook return the changed input or output."
    )
    result = hook(*args, **kwargs)
    if result is None:
        raise InputError(problem)
    return result
