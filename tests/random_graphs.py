"""Small random models, each fixed by a seed."""

import random

import torch
from torch import nn
from torch.nn import functional as F

WIDTHS = (6, 8, 12)
LENGTH, CLASSES = 6, 11


def _attend(x, other, module):
    q, k, v = module(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def _gate(x, other, module):
    gate, value = module(x).chunk(2, -1)
    return F.silu(gate) * value


def _write(x, other, module):
    x = x.clone()
    x[:, 1:3] = other[:, :2, :1].tanh()
    return x


def _channels_first(x, other, module):
    return module(x.transpose(1, 2)).transpose(1, 2)


# Each entry makes a module from the widths before and after, and applies it to two earlier values.
LAYERS = [
    (nn.Linear, lambda x, other, module: module(x)),
    (nn.Linear, lambda x, other, module: module(x.flatten(0, 1)).unflatten(0, x.shape[:2])),
    (lambda a, b: nn.Linear(a, 3 * b), _attend),
    (lambda a, b: nn.Linear(a, 2 * b, bias=False), _gate),
    (lambda a, b: nn.Conv1d(a, b, 3, padding=1, groups=2), _channels_first),
    (lambda a, b: nn.BatchNorm1d(a), _channels_first),
    (lambda a, b: nn.GroupNorm(2, a), _channels_first),
    (lambda a, b: nn.LayerNorm(a), lambda x, other, module: module(x)),
    (None, lambda x, other, module: x + other.mean(-1, keepdim=True)),
    (None, lambda x, other, module: x * other.sum((1, 2), keepdim=True).sigmoid()),
    (None, lambda x, other, module: x - other.relu().amax(1, keepdim=True)[..., :1]),
    (None, lambda x, other, module: x + other.logsumexp(-1, keepdim=True)),
    (None, lambda x, other, module: (x @ x.mT / 8).softmax(-1) @ other),
    (None, lambda x, other, module: torch.cat([x[..., :2], other[..., 2:]], -1).tanh()),
    (None, lambda x, other, module: x.cumsum(1) / 3 + x.detach().flip(1)),
    (None, lambda x, other, module: x.mT.reshape(x.shape)),
    (None, _write),
]


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        chance = random.Random(seed)
        self.embed = nn.Embedding(
            CLASSES, chance.choice(WIDTHS), padding_idx=chance.randrange(CLASSES)
        )
        self.layers, self.steps = nn.ModuleList(), []
        with torch.device("meta"):
            shapes = [torch.empty(2, LENGTH, self.embed.embedding_dim)]
        for _ in range(chance.randint(2, 7)):
            kind, other = chance.randrange(len(LAYERS)), chance.randrange(len(shapes))
            make, run = LAYERS[kind]
            widths = shapes[-1].shape[-1], chance.choice(WIDTHS)
            self.layers.append(make(*widths) if make else nn.Identity())
            self.steps.append((kind, other))
            with torch.device("meta"):
                shapes.append(run(shapes[-1], shapes[other], make and make(*widths)))
        self.head = nn.Linear(shapes[-1].shape[-1], CLASSES)
        if self.head.weight.shape == self.embed.weight.shape:
            self.head.weight = self.embed.weight
        self.smoothing = chance.choice([0.0, 0.1])

    def forward(self, tokens, labels):
        values = [self.embed(tokens)]
        for module, (kind, other) in zip(self.layers, self.steps, strict=True):
            values.append(LAYERS[kind][1](values[-1], values[other], module))
        logits = self.head(values[-1]).flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten(), label_smoothing=self.smoothing)


def tokens(batch_size):
    ids, labels = torch.randint(CLASSES, (2, batch_size, LENGTH))
    return {"tokens": ids, "labels": labels.masked_fill(labels % 4 == 0, -100)}
