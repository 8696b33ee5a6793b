"""Models whose best plan can be worked out by hand."""

from itertools import pairwise

import torch
from torch import nn


class Chain(nn.Module):
    def __init__(self, widths, activation=True, dropout=0.0, norm=False):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(before, after, bias=False),
                *[nn.BatchNorm1d(after)] * norm,
                *[nn.Tanh()] * activation,
                *[nn.Dropout(dropout)] * bool(dropout),
            )
            for before, after in pairwise(widths)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def inputs_of(width):
    return lambda batch_size: {"x": torch.randn(batch_size, width)}


narrow, wide = inputs_of(32), inputs_of(4096)


class Corners(nn.Module):
    """A custom backward that is not linear, detached and frozen parts, and a reused weight."""

    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-1e-3, 1e-3)

    def __init__(self):
        super().__init__()
        self.shared, self.frozen, self.unused = (nn.Linear(32, 32) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.head = nn.Linear(32, 7)
        self.register_buffer("seen", torch.zeros(32))

    def forward(self, x):
        x = self.Clip.apply(self.shared(x).tanh())
        with torch.no_grad():
            self.seen += x.mean(0)
            gate = self.frozen(x).sigmoid()
        x = self.shared(x * gate + x.detach()) + self.frozen(x)
        x[:, :5] *= 2
        return self.head(x).amax(1).mean() + self.head.weight.norm()


class Noise(nn.Module):
    """Returns its dropout mask, in a layout that the weight's pin decides."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 64)

    def forward(self, x):
        kept = nn.functional.dropout(self.layer(x).exp(), 0.5)
        return kept.sum(), kept


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50_257, 8, padding_idx=20_000)

    def forward(self, words):
        return self.embed(words)


class TiedWords(Lookup):
    def __init__(self, smoothing, weighted):
        super().__init__()
        self.smoothing = smoothing
        self.register_buffer("weights", torch.rand(50_257) + 0.5 if weighted else None)

    def forward(self, words):
        logits = nn.functional.linear(self.embed(words).tanh(), self.embed.weight)
        labels = words.roll(1, 1).masked_fill(words == 7, -100).flatten()
        return nn.functional.cross_entropy(
            logits.flatten(0, 1), labels, self.weights, label_smoothing=self.smoothing
        )


def words(batch_size):
    edges = torch.tensor([0, 7, 16_752, 16_753, 20_000, 50_256]).expand(batch_size, -1)
    return {"words": torch.cat([edges, torch.randint(50_257, (batch_size, 3))], 1)}


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 5 * 8 * 16)

    def forward(self, x):
        query, key, value = self.project(x).view(-1, 8, 5, 16).split([4, 2, 2], 1)
        return nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True).mean()


class Chunked(nn.Module):
    """Pads its rows to whole chunks, as state-space layers do, which gives one size two names."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 32)

    def forward(self, x):
        padded = nn.functional.pad(self.project(x), (0, 0, 0, -x.shape[1] % 4))
        chunks = padded.reshape(len(x), -1, 4, 32).cumsum(2).flatten(1, 2)
        return ((chunks.expand(padded.shape) + padded).mT @ padded).square().mean()


def sequences(batch_size, seq_len):
    return {"x": torch.randn(batch_size, seq_len, 32)}
