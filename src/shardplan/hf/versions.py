"""The releases of Hugging Face's libraries that shardplan is tested with.

It relies on some of their private names. With another release it goes on, and says so once.
"""

import warnings
from functools import cache
from importlib.metadata import version

TESTED = {"transformers": ((5, 17), (5, 27)), "peft": ((0, 22), (0, 22)), "trl": ((1, 20), (1, 20))}
"""The first and the last minor release of each."""


@cache
def check_version(library: str) -> None:
    installed, (first, last) = version(library), TESTED[library]
    if not first <= tuple(map(int, installed.split(".")[:2])) <= last:
        tested = " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in (first, last)))
        warnings.warn(
            f"shardplan is tested with {library} {tested}, and {installed} is installed. If "
            "something fails, try a tested release. `shardplan verify` checks a small plan.",
            stacklevel=2,
        )
