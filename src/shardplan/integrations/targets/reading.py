"""What the readers of settings files share: a table that knows which keys were used."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardplan.config import Config
from shardplan.config.units import parse_count
from shardplan.errors import InputError

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0", "none")


@dataclass(frozen=True)
class Unresolved:
    """A value that only running the script would tell."""

    why: str


class Table:
    """One file's settings, under dotted keys. `"auto"` and null count as absent."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path, self._values, self._used = path, dict(_flattened(values)), set[str]()

    def get(self, *keys: str) -> Any:
        """The value of the first of these that is given."""
        self._used.update(keys)
        for key in keys:
            value = self._values.get(key)
            if isinstance(value, Unresolved):
                raise self.error(key, f"{value.why}. Write the value in its place")
            if value is not None and value != "auto":
                return value
        return None

    def count(self, *keys: str) -> int | None:
        """0 and -1 are how trainers say that a size is left to them."""
        value = self.get(*keys)
        if value is None or str(value) in ("0", "-1"):
            return None
        try:
            return parse_count(value)
        except ValueError as error:
            raise self.error(next(filter(self.has, keys)), str(error)) from None

    def switch(self, *keys: str) -> bool | None:
        value = self.get(*keys)
        if value is None:
            return None
        if str(value).lower() not in _TRUE + _FALSE:
            raise self.error(next(filter(self.has, keys)), f"expected true or false, got {value!r}")
        return str(value).lower() in _TRUE

    def word(self, *keys: str) -> str:
        value = self.get(*keys)
        return "" if value is None else str(value).lower()

    def present(self, flag: str) -> bool:
        """For a flag that takes no value."""
        self._used.add(flag)
        return self.has(flag)

    def has(self, key: str) -> bool:
        return key in self._values

    @property
    def has_any(self) -> bool:
        return bool(self._values)

    def has_table(self, name: str) -> bool:
        return any(key.startswith(f"{name}.") for key in self._values)

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.path}: {key}: {problem}.")

    def unused(self) -> list[str]:
        return [key for key in self._values if key not in self._used]


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@dataclass
class Imported:
    """A team's settings, as keys of a config."""

    config: Config
    """The user's own, for its model and its cluster."""
    layers: Callable[[], int]
    """Reads the model's depth, which only the cuts of a pipeline need."""
    keys: dict[str, object] = field(default_factory=dict)
    assumed: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    micro_batch_size: int | None = None
    micro_batches: int | None = None
    global_size: int | None = None
    data_ranks: int = 1
    shapes: dict[str, tuple[str, int]] = field(default_factory=dict)
    """What the file says of the model: for a field of `Architecture`, its own key and value."""

    @property
    def devices(self) -> int:
        return self.config.cluster.devices

    def ranks_left(self, table: Table, **degrees: int) -> int:
        """The data-parallel ranks beside these degrees."""
        left = self.devices
        for degree in degrees.values():
            if left % degree:
                listed = " x ".join(f"{name} {n}" for name, n in degrees.items() if n > 1)
                raise InputError(
                    f"{table.path}: {listed} does not divide the cluster's {self.devices} devices. "
                    "Give the cluster that these settings run on."
                )
            left //= degree
        return left

    def set_recipe(self, **keys: Any) -> None:
        given = {name: value for name, value in keys.items() if value is not None}
        self.keys |= {f"recipe.{name}": value for name, value in given.items()}
        self.data_ranks = given.get("dp_replicate", 1) * given.get("dp_shard", 1)

    def set_precision(self, bf16: bool | None, fp16: bool | None) -> None:
        if fp16:
            self.assumed.append("fp16 is priced as bf16")
        if bf16 or fp16:
            self.keys["train.precision"] = "bf16-mixed"
        elif bf16 is False:
            self.keys["train.precision"] = "fp32"
        else:
            self.assumed.append(
                f"the precision is not given, so it is {self.config.train.precision}"
            )
