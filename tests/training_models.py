"""Small models, each with one trait that training scripts trip over. All take `points`."""

import torch
from torch import nn
from torch.nn import functional as F


class Plain(nn.Module):
    """Its widths divide by no rank count, and one bias leaves some ranks an empty shard."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.norm = nn.Linear(10, 11), nn.LayerNorm(11)
        self.gate, self.last = nn.Linear(11, 1), nn.Linear(11, 6)
        self.dropout = nn.Dropout(dropout)

    def predict(self, x):
        hidden = self.dropout(self.norm(self.first(x)).tanh())
        return self.last(hidden * self.gate(hidden).sigmoid())

    def forward(self, x, y):
        return F.mse_loss(self.predict(x), y)


class Lossless(Plain):
    def forward(self, x, y=None):
        return self.predict(x)


def squared_error(output, batch):
    return F.mse_loss(output, batch["y"])


class Scaled(Plain):
    def __init__(self, kind):
        super().__init__()
        if kind == "parameter":
            self.scale = nn.Parameter(torch.ones(10))
        elif kind == "buffer":
            self.register_buffer("scale", torch.arange(10), persistent=False)
        else:
            self.scale = torch.rand(10)

    def forward(self, x, y):
        return super().forward(x * self.scale, y)


class ResetByParent(Scaled):
    def reset_parameters(self):
        self.scale.copy_(torch.arange(10))
        nn.init.trunc_normal_(self.last.weight, std=0.01, a=-0.02, b=0.02)
        self.gate.weight.mul_(0)


class SetByConstructor(Plain):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.last.weight)


class Branching(Plain):
    def forward(self, x, y):
        return super().forward(x if x.sum() > 0 else -x, y)


@torch.library.custom_op("training_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Unusual(Plain):
    def forward(self, x, y):
        return torch.norm(cube(self.predict(x)) - y, dim=1).mean()


class OptionalInput(Plain):
    def forward(self, x, y, hint=None):
        return super().forward(x if hint is None else x + hint, y)


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(10))

    def forward(self, x, y):
        noisy = F.dropout((x * self.weight).repeat(1, 16), 0.5, self.training)
        return noisy.mean(), noisy


def distillation_inputs(batch_size, seq_len):
    tokens = torch.randint(2048, (batch_size, seq_len))
    return {"input_ids": tokens, "teacher_logits": torch.randn(batch_size, seq_len, 2048)}


def distillation_loss(output, batch):
    wanted = batch["teacher_logits"].softmax(-1)
    return -(wanted * output.logits.log_softmax(-1)).sum(-1).mean()
