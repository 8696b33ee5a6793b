"""The code that the small configs name."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).softmax(-1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))
        self.tail = nn.Sequential(nn.Linear(16, 16, bias=True), nn.Tanh())

    def forward(self, x):
        return self.tail(self.blocks(x)).float().square().mean()


def inputs(batch_size):
    return {"x": torch.randn(batch_size, 16)}


def add_adapters(model):
    import peft

    adapters = peft.LoraConfig(r=4, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    return peft.get_peft_model(model, adapters)
