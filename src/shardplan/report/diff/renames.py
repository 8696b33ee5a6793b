"""Finds which of the plans that left a folder came back under another name."""

import posixpath
from collections.abc import Mapping

from shardplan.config.problems import format_key, leaves
from shardplan.plan.defaults import given_keys, is_among
from shardplan.plan.model import Plan
from shardplan.plan.names import family
from shardplan.report.facts import model_name

_MOST_EDITED = 1 / 3
"""Two configs of one kind of model are one job if at most this share of their keys differ."""


def find_renames(removed: Mapping[str, Plan], added: Mapping[str, Plan]) -> dict[str, str]:
    """For each new name that has one, the old name. The closest plans pair up first."""
    candidates = []
    for old_name, old in removed.items():
        for new_name, new in added.items():
            edited = _share_edited(old, new)
            same_config = _config_path(old_name, old) == _config_path(new_name, new)
            same_model = model_name(old) == model_name(new)
            same_weights = _shapes(old) == _shapes(new)
            if same_config or same_weights or (same_model and edited <= _MOST_EDITED):
                candidates.append((edited, not same_config, new_name, old_name))
    renames: dict[str, str] = {}
    for *_, new_name, old_name in sorted(candidates):
        if new_name not in renames and old_name not in renames.values():
            renames[new_name] = old_name
    return renames


def _config_path(name: str, plan: Plan) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), plan.source.config))


def _shapes(plan: Plan) -> set[tuple[str, tuple[int, ...]]]:
    return {(family(name), tuple(entry.shape)) for name, entry in plan.parameters.items()}


def _share_edited(old: Plan, new: Plan) -> float:
    before, after = (dict(leaves(plan.config.model_dump(mode="json"))) for plan in (old, new))
    given = given_keys(old) + given_keys(new)
    keys = [key for key in before | after if is_among(format_key(key), given)]
    return sum(before.get(key) != after.get(key) for key in keys) / max(len(keys), 1)
