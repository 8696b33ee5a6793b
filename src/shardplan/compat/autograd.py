"""What autograd's engine has been asked for."""

import torch


def is_plain_backward() -> bool:
    """During a backward pass, whether it adds to `.grad` of every leaf that it reaches.

    It does not under `backward(inputs=...)` and `torch.autograd.grad`.
    """
    return bool(torch.autograd._is_checkpoint_valid())
