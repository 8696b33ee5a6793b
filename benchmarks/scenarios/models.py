"""The benchmark's models that transformers does not have."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self, given, made, time_width):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, given), nn.SiLU(), _convolution(given, made))
        self.time = nn.Linear(time_width, made)
        self.second = nn.Sequential(nn.GroupNorm(32, made), nn.SiLU(), _convolution(made, made))
        self.skip = nn.Identity() if given == made else nn.Conv2d(given, made, 1)

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    """A diffusion model's denoiser: four levels, with two residual blocks down and two up."""

    def __init__(self, widths=(320, 640, 1280, 1280)):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(256, 1280), nn.SiLU())
        self.stem = _convolution(3, widths[0])
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for given, made in itertools.pairwise([widths[0], *widths]):
            self.down.append(
                nn.ModuleList([Residual(given, made, 1280), Residual(made, made, 1280)])
            )
            self.up.insert(
                0, nn.ModuleList([Residual(2 * made, made, 1280), Residual(made, given, 1280)])
            )
        self.middle = Residual(widths[-1], widths[-1], 1280)
        self.head = _convolution(widths[0], 3)

    def forward(self, image, noise, time):
        x, time, skips = self.stem(image + noise), self.time(time), []
        for first, second in self.down:
            skips.append(second(first(x, time), time))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x, time)
        for first, second in self.up:
            x = torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1)
            x = second(first(x, time), time)
        return F.mse_loss(self.head(x), noise)


def _convolution(given, made):
    return nn.Conv2d(given, made, 3, padding=1)


def noisy_images(batch_size):
    image, noise = torch.randn(2, batch_size, 3, 256, 256)
    return {"image": image, "noise": noise, "time": torch.randn(batch_size, 256)}


class Irregular(nn.Module):
    """Five ops a layer, and no two layers of the same shape."""

    def __init__(self, layers):
        super().__init__()
        widths = [1024 + 8 * (37 * layer % layers) for layer in range(layers + 1)]
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(given), nn.Linear(given, made))
            for given, made in itertools.pairwise(widths)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            x = F.gelu(x) + 0.5 * x
        return x.square().mean()


def token_vectors(batch_size):
    return {"x": torch.randn(batch_size, 512, 1024)}
