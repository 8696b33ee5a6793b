"""A model with one run of memory-bound ops, so that compiling it is quick."""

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
