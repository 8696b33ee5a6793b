"""Tells the tests of sizes that decide a graph from those that decide only strides or a kernel.

To infer a result, torch asks whether a size is 1, whether a tensor is contiguous, or which
backend suits it. The op is called again at run time and asks again, so only the tests that decide
its result's shape must hold for a graph to be reused.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import sympy  # type: ignore[import-untyped]

_SHAPED_BY_COMPARISON = re.compile(
    r"slice|narrow|split|chunk|range|diag|unfold|tri[lu]_indices|linalg_|svd|qr|combinations"
)


def is_about_layout(test: Any, answer: bool) -> bool:
    """Whether an answer leaves the sizes free. One that makes two sizes equal does not."""
    return not test.has(sympy.Eq if answer else sympy.Ne)


def _rules_out_one(test: Any, answer: bool) -> bool:
    is_with_one = isinstance(test, sympy.Eq | sympy.Ne) and 1 in test.args
    return is_with_one and is_about_layout(test, answer)


def harmless_tests(name: str, args: Mapping[str, Any]) -> Callable[[Any, bool], bool] | None:
    """Which of the tests made while an op's result is inferred need no guard."""
    namespace, kind = name.split(".")[:2]
    if namespace not in ("aten", "shardplan") or kind.startswith("squeeze"):
        return None
    if _SHAPED_BY_COMPARISON.search(kind) or args.get("ceil_mode"):
        return _rules_out_one
    return is_about_layout
