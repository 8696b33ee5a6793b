"""A recipe with nothing left to search, and the overrides that ask for exactly that."""

import json
from collections.abc import Mapping

from shardplan.config.model import Recipe, Recompute, Section


class Settings(Section):
    """What a person would type into a trainer."""

    recipe: Recipe
    micro_batches: int
    recompute: Recompute
    recompute_blocks: list[int] | None = None

    def keys(self) -> dict[str, object]:
        """As a config has them, without the recipe's defaults."""
        found: dict[str, object] = {
            f"recipe.{key}": value
            for key, value in self.recipe.model_dump(exclude_defaults=True).items()
        }
        found["recipe.zero_stage"] = self.recipe.zero_stage  # Its default depends on the target.
        found |= {"batch.micro_batches": self.micro_batches, "search.recompute": self.recompute}
        if self.recompute_blocks:
            found["search.recompute_blocks"] = self.recompute_blocks
        return found


def as_overrides(keys: Mapping[str, object]) -> list[str]:
    """None removes a key."""
    return [f"{key}={_written(value)}" for key, value in keys.items()]


def _written(value: object) -> str:
    if isinstance(value, str) and value.replace("-", "").isalpha() and value not in _KEYWORDS:
        return value
    return "" if value is None else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


_KEYWORDS = "true", "false", "inf", "nan"
