"""A small language model with every part that `habits.py` changes. No width divides evenly.

Most of a draw's time goes into tracing again, so the ops are ones that trace quickly.
"""

import torch
from torch import nn

VOCABULARY, WIDTH = 13, 6


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, hidden):
        return hidden * self.weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.up, self.down = (
            Gain(),
            nn.Linear(WIDTH, 9),
            nn.Linear(9, WIDTH),
        )
        self.act, self.dropout = nn.Tanh(), nn.Dropout(0.0)
        self.scale, self.is_residual = 1.0, True

    def forward(self, hidden):
        change = self.scale * self.dropout(self.down(self.act(self.up(self.gain(hidden)))))
        return hidden + change if self.is_residual else hidden.tanh() + change


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head.weight = self.embedding.weight
        self.temperature = 2.0

    def forward(self, input_ids, targets, offset=None, weight=1.0):
        hidden = self.embedding(input_ids)
        if offset is not None:
            hidden = hidden + offset
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden) / self.temperature
        return {"loss": weight * (logits - targets).square().mean() / 4, "logits": logits}


def tokens(rows, seq_len):
    input_ids = torch.randint(VOCABULARY, (rows, seq_len))
    return {
        "input_ids": input_ids,
        "targets": torch.randn(rows, seq_len, VOCABULARY),
        "weight": 0.5,
    }


def two_adapters(model):
    import peft

    targets = ["up", "down"] if isinstance(model, Model) else ["q_proj", "down_proj"]
    adapter = {"r": 3, "target_modules": targets, "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(**adapter))
    model.add_adapter("other", peft.LoraConfig(**adapter))
    return model
