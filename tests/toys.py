"""Small models made of one function, for testing the tracer."""

import torch
from torch import nn

from shardplan.trace.inputs import Inputs, Placeholder
from shardplan.trace.tracer import trace

WIDTH = 6


class Toy(nn.Module):
    """`body(self, x)` with two layers and a buffer at hand, reduced to a loss."""

    def __init__(self, body, setup=None):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("state", torch.randn(WIDTH))
        self.body = body
        if setup:
            setup(self)

    def forward(self, x):
        y = self.body(self, x)
        return y.float().sin().mean(), y


def batch_of(rows=4, length=5):
    return {"x": torch.randn(rows, length, WIDTH)}


def trace_toy(model, rows=4, length=5, **options):
    x = Placeholder(torch.float32, ("batch", "seq", WIDTH))
    return trace(model, Inputs({"x": x}, {"batch": rows, "seq": length}), **options)
