"""Models with settings that scripts change after `apply`."""

import math
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

GAIN = 1.0


class Schedule:
    def __init__(self):
        self.shift, self.unread = 0.0, 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(6), nn.ReLU()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Tunable(nn.Module):
    slope = 1.0

    def __init__(self, blocks=2):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
        self.head, self.dropout = nn.Linear(6, 3), nn.Dropout(0.0)
        self.temperature, self.decay, self.squeezes = 1.0, 0.0, False
        self.schedule, self.options = Schedule(), SimpleNamespace(terms={"scale": [1.0]})
        self.table = torch.linspace(1, 2, 3, device="cpu")
        self.register_buffer("offset", torch.zeros(3))

    @property
    def scale(self):
        return self.options.terms["scale"][0] * self.slope * GAIN * math.exp(-self.decay)

    def forward(self, x, weight=1.0, attention_mask=None, prompt=None, cap=2.0):
        hidden = self.dropout(self.blocks(x if prompt is None else x + prompt))
        logits = self.head(hidden) * self.table / self.temperature * self.scale + self.offset
        logits = logits + self.schedule.shift
        if attention_mask is not None:
            logits = logits + attention_mask[..., None]
        if cap is not None:
            logits = (logits / cap).tanh()
        if self.squeezes:
            logits = logits.squeeze().sum(1)
        if not torch.is_grad_enabled():
            logits = logits + 1
        loss = (logits.square().mean() + x.square().mean()) * weight
        return {"loss": loss, "logits": logits, "positive": (logits > 0).sum()}


def sequences(rows, seq_len):
    return {"x": torch.randn(rows, seq_len, 6), "weight": 0.5}


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 4), nn.BatchNorm1d(4)

    def forward(self, x, weight):
        return self.norm(self.first(x).flatten(0, 1)).tanh().square().mean() * weight


def with_frozen_norm(model):
    model.norm.eval()
    return model


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x)


def noisy_sequences(rows, seq_len):
    return {"x": torch.randn(rows, seq_len, 6), "noise": torch.randn(rows, seq_len, 6)}


def noise_error(output, batch):
    return F.mse_loss(output, batch["noise"])


class Wide(nn.Module):
    """Its weights take most of a step's memory, or with many tokens its logits."""

    def __init__(self, width, classes, returns_logits=False):
        super().__init__()
        self.table, self.returns_logits = nn.Embedding(classes, width), returns_logits
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
        self.head = nn.Linear(width, classes)

    def forward(self, ids):
        logits = self.head(self.layers(self.table(ids)))
        loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
        return (logits, loss) if self.returns_logits else loss


def tokens(rows, seq_len):
    return {"ids": torch.randint(32, (rows, seq_len))}


def with_two_adapters(model):
    import peft

    def config():
        return peft.LoraConfig(r=2, target_modules=["up", "head"], init_lora_weights=False)

    model = peft.get_peft_model(model, config())
    model.add_adapter("reference", config())
    model.set_adapter("default")
    return model
