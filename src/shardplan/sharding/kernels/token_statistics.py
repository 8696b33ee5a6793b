"""What trainers log about each token's prediction, from any range of the vocabulary.

Every row is the logarithm of a sum over the classes. So one log-sum-exp joins the chunks of a head
and the ranks of a split vocabulary alike, as it does for the cross-entropy's own terms. A sum that
may be negative takes two rows, one for each sign.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_SHARPNESS = 2.0**40
"""A log-sum-exp of logits that are this much larger is their maximum."""
_TIE_BREAK = 100
"""Far above what a log-sum-exp adds to the maximum, and far below any gap between two logits."""


class TokenStatistics(NamedTuple):
    entropy: Tensor
    log_sum_sq_probs: Tensor
    mean_logits: Tensor
    is_top1: Tensor


@torch.no_grad()
def statistics_of_range(logits: Tensor, local: Tensor) -> Tensor:
    """Classes are dim 1. `local` is each target's position among them, which may lie outside."""
    peak, best = logits.max(1)
    shifted = (logits - peak.nan_to_num(neginf=0).unsqueeze(1)).exp_()
    mass, norm = shifted.sum(1).double(), torch.linalg.vector_norm(shifted, dim=1).double()
    spread = torch.special.entr(shifted, out=shifted).sum(1).double()
    peak, total = peak.double(), logits.sum(1).double()
    weighted = peak.nan_to_num(neginf=0) * mass - spread
    # As with argmax, the first of equal logits wins.
    score = _SHARPNESS * peak + _TIE_BREAK * (local - best).sign()
    return torch.stack(
        [
            peak + mass.log(),
            2 * (peak + norm.log()),
            *(peak + (sign * weighted).clamp(min=0).log() for sign in (1, -1)),
            *((sign * total).clamp(min=0).log() for sign in (1, -1)),
            score.masked_fill(best != local, -torch.inf),
            score.masked_fill(best == local, -torch.inf),
        ]
    )


def finished(rows: Tensor, classes: int) -> TokenStatistics:
    """From the rows of the whole vocabulary."""
    total, squares, above, below, positive, negative, of_target, of_others = rows
    expected_logit = (above - total).exp() - (below - total).exp()
    return TokenStatistics(
        entropy=(total - expected_logit).float(),
        log_sum_sq_probs=(squares - 2 * total).float(),
        mean_logits=((positive.exp() - negative.exp()) / classes).float(),
        is_top1=of_target > of_others,
    )
