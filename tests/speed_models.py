"""Models for the fast paths: few ops to compile, and gradients that share their memory."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(16, 128), nn.Linear(64, 16)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return x + self.down(self.dropout(gate.sigmoid() * gate * value))


class Gated(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(4)))

    def forward(self, x):
        return self.blocks(x).mean()


def sequences(batch_size, seq_len):
    return {"x": torch.randn(batch_size, seq_len, 16)}


class Offsets(nn.Module):
    """With one row at a time, both offsets and the scaled input get the very same gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(1, 512, 1024)) for _ in range(2))
        self.scale = nn.Parameter(torch.randn(1024))

    def forward(self, x):
        return (x * self.scale + (self.first + self.second)).tanh().mean()


def planes(batch_size):
    return {"x": torch.randn(batch_size, 512, 1024)}
