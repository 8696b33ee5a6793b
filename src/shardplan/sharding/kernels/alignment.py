"""The CTC loss, in a form that can be traced."""

import torch
from torch import Tensor

from shardplan.sharding.kernels.local import has_data


def ctc_losses(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """The loss of each sample."""
    # Torch's kernel reads the lengths to size its workspace, so it needs data, and some rows.
    if not has_data(log_probs) or log_probs.numel() == 0:
        return log_probs.logsumexp(2).sum(0)
    lengths = input_lengths, target_lengths
    return torch.ctc_loss(log_probs, targets, *lengths, blank, 0, zero_infinity)
