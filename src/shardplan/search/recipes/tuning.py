"""Finds a hand recipe's best micro-batch count and activation checkpointing, by simulation."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from shardplan.config.model import Recompute
from shardplan.config.settings import Settings
from shardplan.errors import InputError
from shardplan.program.chunking import chunks_of
from shardplan.program.decisions import Decisions, Place
from shardplan.program.pipeline import ZERO_BUBBLE
from shardplan.search import constants
from shardplan.search.checkpointing.policies import (
    recomputed_by_block,
    with_inputs_offloaded,
    with_recomputed,
)
from shardplan.search.cuts import balanced, cut_after
from shardplan.search.problem import Best, Evaluated, Problem
from shardplan.search.recipes.candidates import Candidate
from shardplan.search.recipes.screening import RoughEstimates


class Checkpointing(NamedTuple):
    policy: Recompute
    blocks: tuple[int, ...] | None = None
    """For each pipeline stage, how many of its first blocks follow the policy. None is all."""


class Tuned(NamedTuple):
    evaluated: Evaluated
    candidate: Candidate
    checkpointing: Checkpointing
    blocks_in_all: int

    def describe(self) -> str:
        recipe, (policy, blocks) = self.candidate.recipe, self.checkpointing
        parts = [f"{key}={getattr(recipe, key)}" for key in _DESCRIBED if getattr(recipe, key) > 1]
        if recipe.pp > 1:
            parts.append(f"zero_stage={recipe.zero_stage}")
        if recipe.schedule:
            parts.append(f"schedule={recipe.schedule}")
        some = ""
        if blocks is not None:
            some = f" on {min(sum(blocks), self.blocks_in_all)} of {self.blocks_in_all} blocks"
        parts += [f"micro_batches={self.candidate.micro_batches}", f"recompute={policy}{some}"]
        if recipe.offload_inputs:
            parts.append("inputs offloaded")
        if (chunks := chunks_of(self.evaluated.decisions.factored.graph)) > 1:
            parts.append(f"loss_chunks={chunks}")
        return ", ".join(parts)

    @property
    def settings(self) -> Settings:
        (recipe, _, count), (policy, blocks) = self.candidate, self.checkpointing
        listed = None if blocks is None else list(blocks)
        return Settings(
            recipe=recipe, micro_batches=count, recompute=policy, recompute_blocks=listed
        )


_DESCRIBED = "pp", "virtual_stages", "dp_replicate", "dp_shard", "cp", "tp", "ep"


def best_of(
    problem: Problem, candidates: Iterable[Candidate], rival_s: float = math.inf
) -> Tuned | None:
    """Without a pipeline, recomputation and smaller micro-batches never save time. So a recipe
    without them bounds all its variants, and the most promising recipes are tuned first."""
    best = _BestTuned(rival_s)
    recipes = [
        [Tuner(problem, candidate, best) for candidate in alike]
        for _, alike in groupby(candidates, key=lambda each: (each.recipe, each.mesh))
    ]
    for tuners in sorted(recipes, key=lambda tuners: tuners[0].plain().seconds):
        _tune_micro_batches(tuners, best)
    return best.tuned


def ranked_pipelines(problem: Problem, candidates: Sequence[Candidate]) -> list[Tuned]:
    """More micro-batches shrink a pipeline's bubble, so no candidate bounds another. A rough
    estimate picks the few that are tuned. The best comes first."""
    if len(candidates) > constants.PIPELINES_SIMULATED:
        in_order = sorted(candidates, key=RoughEstimates(problem).sort_key)
        candidates = in_order[: constants.PIPELINES_SIMULATED]
    overall = Best()
    found = _tuned_in_turn(problem, candidates, overall)
    if not problem.config.recipe and not problem.config.train.other_trainer:
        # It differs from the others only in its bubble, so it is tried with the best of them.
        twins = dict.fromkeys(_with_zero_bubble(each.candidate) for each in found)
        found += _tuned_in_turn(problem, list(twins)[: constants.ZERO_BUBBLE_TRIED], overall)
    return sorted(found, key=lambda tuned: tuned.evaluated.sort_key)


def _with_zero_bubble(candidate: Candidate) -> Candidate:
    return candidate.with_keys(virtual_stages=1, schedule=ZERO_BUBBLE)


def _tuned_in_turn(problem: Problem, candidates: Sequence[Candidate], overall: Best) -> list[Tuned]:
    found = list[Tuned]()
    for candidate in candidates:
        best = _BestTuned(rival_s=overall.to_beat)
        try:
            _tune_micro_batches([Tuner(problem, candidate, best)], best)
        except InputError:
            if candidate is candidates[-1] and overall.plan is None:
                raise
        if best.tuned:
            found.append(best.tuned)
            overall.offer(best.plan)
    return sorted(found, key=lambda tuned: tuned.evaluated.sort_key)


class _BestTuned(Best):
    tuned: Tuned | None = None


def _tune_micro_batches(tuners: Sequence["Tuner"], best: _BestTuned) -> None:
    """`tuners` are one recipe's, by rising micro-batch count."""
    too_large, known = [], None
    for tuner in tuners:
        if known is None or tuner is tuners[-1] or tuner.may_fit_given(known):
            to_beat, known = best.to_beat, tuner.offer(tuner.least)
            if known.fits or known.seconds >= to_beat:
                break
        too_large.append(tuner)
        # One micro-batch may need least of all, since it holds no gradients in forward.
        if len(too_large) == 2 and not tuners[-1].can_fit():
            too_large.pop()
            break
    is_hopeless = False
    for tuner in reversed(too_large):
        if (tuner is tuners[0] or not is_hopeless) and tuner.may_win:
            is_hopeless |= not tuner.tune_checkpointing(tuners)


class Tuner:
    """Simulates one candidate under several kinds of checkpointing, and offers each to `best`."""

    def __init__(self, problem: Problem, candidate: Candidate, best: _BestTuned) -> None:
        self._problem, self._candidate, self._best = problem, candidate, best
        search = problem.config.search
        self._is_free = search.recompute == "auto"
        self.least = Checkpointing("none" if self._is_free else search.recompute)
        """No more than the config demands."""
        counts, recipe = search.recompute_blocks, problem.config.recipe
        if counts and recipe and recipe.pp == candidate.recipe.pp:
            self.least = Checkpointing("full", tuple(counts * (recipe.pp // len(counts))))
        self._evaluated: dict[Checkpointing, Evaluated] = {}
        self._blocks: list[list[list[Place]]] = []

    def plain(self) -> Evaluated:
        return self._evaluate(self.least)

    def offer(self, checkpointing: Checkpointing) -> Evaluated:
        evaluated = self._evaluate(checkpointing)
        if self._best.offer(evaluated):
            count = sum(map(len, self._blocks))
            candidate = self._candidate
            if candidate.recipe.offload_inputs and not evaluated.offloads:
                candidate = candidate.with_keys(offload_inputs=False)
            self._best.tuned = Tuned(evaluated, candidate, checkpointing, count)
        return evaluated

    def may_fit_given(self, other: Evaluated) -> bool:
        """`other` is this recipe with another micro-batch count. Activations scale with it."""
        scale = other.decisions.micro_batches / self._candidate.micro_batches
        memory = other.simulation.peak.memory
        state = memory["parameters"] + memory["optimizer"]
        return state + memory["activations"] * scale < other.limit

    @property
    def may_win(self) -> bool:
        """Checkpointing saves no time. This is not worth a simulation of its own."""
        plain = self._evaluated.get(self.least)
        return plain is None or plain.seconds < self._best.to_beat

    def can_fit(self) -> bool:
        return self.offer(self.least).fits or (self._is_free and self.offer(_FULL).fits)

    def tune_checkpointing(self, siblings: Sequence["Tuner"]) -> bool:
        """Tries it selectively, and fully on the fewest blocks. Returns whether any can fit.
        `siblings` have the same recipe, and other micro-batch counts."""
        if not self._is_free or self._is_ruled_out(_FULL, siblings) or not self.offer(_FULL).fits:
            return False
        target = self._problem.config.train.other_trainer
        offloads = self._candidate.recipe.offload_inputs
        has_selective = not offloads and (not target or "selective" in target.recompute)
        if has_selective and not self._is_ruled_out(_SELECTIVE, siblings):
            self.offer(_SELECTIVE)
        if self._best.fits and self._least_s_with_some_blocks() >= self._best.to_beat:
            return True
        if not target:
            self._tune_each_stage()
        elif target.recomputes_some_blocks and self._candidate.recipe.virtual_stages == 1:
            self._tune_all_stages_alike()
        return True

    def _is_ruled_out(self, checkpointing: Checkpointing, siblings: Sequence["Tuner"]) -> bool:
        """Until something fits, even a plan that is too large may be the smallest of all."""
        known = (each._evaluated.get(checkpointing) for each in siblings)
        return self._best.fits and not all(map(self.may_fit_given, filter(None, known)))

    def _least_s_with_some_blocks(self) -> float:
        """Recomputing a share of the blocks saves at most that share of the activations."""
        plain, full = self.plain(), self._evaluate(_FULL)
        if self._candidate.recipe.pp > 1:
            return min(plain.seconds, full.seconds)  # The fullest stage may not be the slowest.
        share = plain.excess / max(plain.simulation.peak.memory["activations"], 1)
        return plain.seconds + min(share, 1) * (full.seconds - plain.seconds)

    def _tune_all_stages_alike(self) -> None:
        sizes = list(map(len, self._blocks_by_stage()))

        def fits(count: int) -> bool:
            return self.offer(Checkpointing("full", (count,) * len(sizes))).fits

        bisect_left(range(1, max(sizes)), True, key=fits)

    def _tune_each_stage(self) -> None:
        sizes = list(map(len, self._blocks_by_stage()))
        too_large = self._evaluate(Checkpointing("full", (0,) * len(sizes)))
        full = self._evaluate(_FULL)
        searches = [
            _FewestBlocks(size, too_large.on_stages([stage]), full.on_stages([stage]))
            for stage, size in enumerate(sizes)
        ]
        # Stages do not share memory, so one simulation serves the searches of all.
        while any(each.is_open for each in searches) and too_large.seconds < self._best.to_beat:
            trial = self.offer(Checkpointing("full", tuple(each.guess for each in searches)))
            open_stages = [stage for stage, each in enumerate(searches) if each.is_open]
            fitted = [searches[stage].learn(trial.on_stages([stage])) for stage in open_stages]
            if not any(fitted):
                too_large = trial
        if (enough := [each.enough for each in searches]) != sizes:
            self.offer(Checkpointing("full", tuple(enough)))

    def _evaluate(self, checkpointing: Checkpointing) -> Evaluated:
        policy, counts = checkpointing
        if counts == (0,):
            return self._evaluate(Checkpointing("none"))
        if checkpointing not in self._evaluated:
            decisions = self._whole(policy) if counts is None else self._in_part(counts)
            if self._candidate.recipe.offload_inputs:
                decisions = with_inputs_offloaded(decisions)
            self._evaluated[checkpointing] = self._problem.evaluate(decisions)
        return self._evaluated[checkpointing]

    @cached_property
    def _uncut(self) -> Decisions:
        return self._candidate.decisions(self._problem)

    def _whole(self, policy: str) -> Decisions:
        problem, candidate, decisions = self._problem, self._candidate, self._uncut
        cost_model = problem.cost_model(candidate.mesh, candidate.micro_batches)
        blocks = recomputed_by_block(decisions, cost_model, policy)
        decisions = with_recomputed(decisions, blocks.values())
        if candidate.recipe.stage_blocks and candidate.recipe.pp > 1:
            return cut_after(decisions, candidate.pipeline, candidate.recipe.stage_blocks)
        return balanced(decisions, cost_model, candidate.pipeline)

    def _in_part(self, counts: tuple[int, ...]) -> Decisions:
        """It keeps the cuts of full checkpointing."""
        pairs = zip(self._blocks_by_stage(), counts, strict=True)
        chosen = [block for blocks, count in pairs for block in blocks[:count]]
        return with_recomputed(self._evaluate(_FULL).decisions, chosen)

    def _blocks_by_stage(self) -> list[list[list[Place]]]:
        if not self._blocks:
            program = self._evaluate(_FULL).simulation.program
            cost_model = self._problem.cost_model(*self._candidate[1:])
            blocks = recomputed_by_block(program.decisions, cost_model, "full")
            for stage in range(self._candidate.recipe.pp):
                self._blocks.append([blocks[k] for k in program.segments_on(stage) if k in blocks])
        return self._blocks


_FULL, _SELECTIVE = Checkpointing("full"), Checkpointing("selective")


class _FewestBlocks:
    """Looks for the fewest blocks that one pipeline stage must checkpoint in order to fit."""

    def __init__(self, blocks: int, with_none: Evaluated, with_all: Evaluated) -> None:
        self._too_few, self._excess = 0, with_none.excess
        self.enough, self._room = 0 if with_none.fits else blocks, -with_all.excess

    @property
    def is_open(self) -> bool:
        return self.enough - self._too_few > 1

    @property
    def guess(self) -> int:
        """Like blocks save the same, so it is usually right, and one more trial confirms it."""
        if not self.is_open:
            return self.enough
        # If it is the host's memory that is short, the device's peak says nothing.
        share = self._excess / (self._excess + self._room) if self._excess > 0 else 1 / 2
        more = math.ceil(share * (self.enough - self._too_few))
        return min(self._too_few + more, self.enough - 1)

    def learn(self, trial: Evaluated) -> bool:
        """From the simulation of `guess`. Returns whether that fitted."""
        if trial.fits:
            # The peak may be elsewhere, and not move. Guesses must then go further each time.
            is_flat = -trial.excess >= self._room
            self.enough, self._room = self.guess, max(-trial.excess, 2 * self._room * is_flat)
        else:
            self._too_few, self._excess = self.guess, trial.excess
        return trial.fits
