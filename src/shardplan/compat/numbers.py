"""Symbols for numbers that are not sizes."""

from typing import Any

from shardplan.compat.torch_private import SymbolTable


def symbolic_number(table: SymbolTable, name: str, example: float) -> Any:
    """A `SymInt` or `SymFloat` of any sign, which `table` knows as `name`."""
    import sympy  # type: ignore[import-untyped]
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    shapes, source = table._shapes, ConstantSource(name)
    example = example if isinstance(example, int) else float(example)
    created = shapes.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
    if isinstance(example, int):
        table._names[created] = sympy.Symbol(name, integer=True)
        return shapes.create_symintnode(created, hint=example, source=source)
    table._names[created] = sympy.Symbol(name, real=True)
    return shapes.create_symfloatnode(created, hint=example, source=source)
