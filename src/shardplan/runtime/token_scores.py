"""What a causal language model makes of each token of a batch, with no logits returned."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.ir.graph import Graph
from shardplan.runtime.batches import IGNORED, Batch
from shardplan.sharding.kernels.token_statistics import finished

NO_SCORES = (
    "This trainer needs the log-probability of each next token, and the model's loss is not one "
    "cross-entropy over those. Use a causal language model, and pass it labels."
)


@dataclass(frozen=True)
class TokenScores:
    loss: Tensor
    """The model's own, over the rows of all data ranks."""
    balancing_loss: Tensor | None
    by_token: dict[str, Tensor]
    """`log_probs`, `label_mask` and the fields of `TokenStatistics`, for this rank's rows and each
    token but the first. They are zero where a token has no label."""

    def part(self, rows: slice, length: int) -> "TokenScores":
        """For some rows, which had `length` tokens before they were padded."""
        by_token = {name: each[rows, : length - 1] for name, each in self.by_token.items()}
        return TokenScores(self.loss, self.balancing_loss, by_token)


def token_scores(results: Sequence[Tensor], graph: Graph, batch: Batch) -> TokenScores:
    """From the results of `program.scoring.for_token_scores`."""
    loss, terms, statistics, targets, *balancing = results
    labels = batch.tensors["labels"].to(targets.device)
    rows, length = labels.shape
    width = targets.numel() // max(rows, 1)
    first = max(width - length, 0)  # Prompt tuning puts tokens of its own in front.

    def by_token(tensor: Tensor) -> Tensor:
        return tensor.reshape(rows, width)[:, first : first + length - 1]

    if not torch.equal(by_token(targets), labels[:, 1:]):
        raise InputError(NO_SCORES)
    loss_op = graph.nodes[graph.producers[graph.outputs[1]]].op
    found = {"log_probs": terms[1] - terms[0]} | finished(
        statistics, loss_op.args["classes"]
    )._asdict()
    is_labelled = labels[:, 1:] != IGNORED
    scores = {name: by_token(each).masked_fill(~is_labelled, 0) for name, each in found.items()}
    whole = TokenScores(loss, next(iter(balancing), None), scores | {"label_mask": is_labelled})
    return whole.part(
        slice(None), batch.own_lengths.get(str(batch.arguments["labels"].shape[1]), length)
    )
