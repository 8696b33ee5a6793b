"""Models for the tests of the commands that start ranks. They load without transformers."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.RMSNorm(width), dropout
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        heads = [
            h.unflatten(-1, (2, -1)).transpose(1, 2) for h in self.up(self.norm(x)).chunk(3, -1)
        ]
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout)
        return x + F.dropout(self.down(mixed.transpose(1, 2).flatten(2)), self.dropout)


class Tagger(nn.Module):
    def __init__(self, width=16, dropout=0.0, noise=0.0):
        super().__init__()
        self.embed, self.noise = nn.Embedding(22, width), noise
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(2)))
        self.head = nn.Linear(width, 22)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        if self.noise:
            x = x + self.noise * torch.randn_like(x)
        return F.cross_entropy(self.head(self.blocks(x)).flatten(0, 1), labels.flatten())


def tokens(batch_size, seq_len):
    drawn = torch.randint(22, (batch_size, seq_len))
    return {"tokens": drawn, "labels": drawn.clone()}
