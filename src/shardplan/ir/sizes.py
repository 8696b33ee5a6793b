"""Sizes that depend on the batch or the sequence length."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any

BATCH = "batch"
"""The rows of one micro-batch, over all data ranks."""
STEP_BATCH = "step_batch"
"""The rows of all micro-batches of a step."""
SEQUENCE = "seq"

Sizes = Mapping[str, Any]
"""The value of each symbol."""


@dataclass(frozen=True, slots=True)
class Symbolic:
    """A whole number times a product of terms, each a Python expression over symbols."""

    terms: tuple[str, ...]
    coefficient: int = 1

    def __repr__(self) -> str:
        lead = [str(self.coefficient)] if self.coefficient != 1 else []
        return "*".join([*lead, *self.terms])


Size = int | Symbolic


def symbol(expression: str) -> Symbolic:
    return Symbolic((expression if expression.isidentifier() else f"({expression})",))


def product(sizes: Iterable[Size]) -> Size:
    coefficient, terms = 1, list[str]()
    for size in sizes:
        coefficient *= _coefficient(size)
        terms += _terms(size)
    return _size(coefficient, terms)


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, or None unless that is whole for all values of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    terms, taken = Counter(_terms(size)), Counter(_terms(divisor))
    if not divisor or _coefficient(size) % _coefficient(divisor) or taken - terms:
        return None
    return _size(_coefficient(size) // _coefficient(divisor), (terms - taken).elements())


def common_divisor(a: Size, b: Size) -> Size:
    shared = Counter(_terms(a)) & Counter(_terms(b))
    return _size(math.gcd(_coefficient(a), _coefficient(b)), shared.elements())


def mentions(size: object, name: str) -> bool:
    return isinstance(size, Symbolic) and name in symbols_in(size)


@cache
def symbols_in(size: Symbolic) -> frozenset[str]:
    return frozenset(re.findall(r"(?<![\w.])[A-Za-z_]\w*(?![\w.(])", repr(size)))


def evaluate(size: Size, sizes: Sizes) -> Any:
    if isinstance(size, int):
        return size
    # The expression was printed by the tracer; nothing from a plan or a config is evaluated.
    return eval(_compiled(size), {"math": math}, sizes)


@cache
def _compiled(size: Symbolic) -> CodeType:
    return compile(repr(size), "<size>", "eval")


def _coefficient(size: Size) -> int:
    return size if isinstance(size, int) else size.coefficient


def _terms(size: Size) -> tuple[str, ...]:
    return () if isinstance(size, int) else size.terms


def _size(coefficient: int, terms: Iterable[str]) -> Size:
    ordered = tuple(sorted(terms))
    return Symbolic(ordered, coefficient) if ordered and coefficient else coefficient
