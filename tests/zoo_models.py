"""The zoo's models that do not come from Hugging Face, and their inputs."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 88


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 32)
        self.transformer = nn.Transformer(32, 4, 2, 3, 56, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, source, target, labels):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device)
        hidden = self.transformer(self.embed(source), self.embed(target), tgt_mask=mask)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def translations(batch_size, seq_len):
    source = torch.randint(VOCABULARY, (batch_size, seq_len))
    target, labels = torch.randint(VOCABULARY, (2, batch_size, seq_len - 2))
    return {"source": source, "target": target, "labels": labels}


def _convolutions(before, after, dropout):
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1),
        nn.GroupNorm(2, after),
        nn.SiLU(),
        *[nn.Dropout(dropout)] * bool(dropout),
        nn.Conv2d(after, after, 3, padding=1, bias=False),
        nn.BatchNorm2d(after),
        nn.SiLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        block = partial(_convolutions, dropout=dropout)
        self.down = nn.ModuleList([block(3, 8), block(8, 12)])
        self.middle = block(12, 20)
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(20, 12, 2, stride=2), nn.Upsample(scale_factor=2, mode="bilinear")]
        )
        self.up = nn.ModuleList([block(24, 12), block(20, 8)])
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, image, noise):
        x, skips = image + noise, []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], dim=1))
        return F.mse_loss(self.head(x), noise)


def noisy_images(batch_size):
    image, noise = torch.randn(2, batch_size, 3, 16, 12)
    return {"image": image, "noise": noise}


def labelled_images(batch_size):
    labels = torch.randint(10, (batch_size,))
    return {"pixel_values": torch.randn(batch_size, 3, 24, 20), "labels": labels}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 20)
        self.lstm = nn.LSTM(20, 24, num_layers=2, batch_first=True)
        self.head = nn.Linear(24, VOCABULARY)

    def forward(self, tokens, labels):
        hidden, _ = self.lstm(self.embed(tokens))
        return F.cross_entropy(self.head(hidden).transpose(1, 2), labels)


def token_pairs(batch_size, seq_len):
    tokens, labels = torch.randint(VOCABULARY, (2, batch_size, seq_len))
    return {"tokens": tokens, "labels": labels}


class Perceptron(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        hidden = [layer for _ in range(depth) for layer in (nn.Linear(24, 24), nn.Tanh())]
        self.layers = nn.Sequential(nn.Linear(10, 24), nn.GELU(), *hidden, nn.Linear(24, 6))

    def forward(self, x, y):
        return F.mse_loss(self.layers(x), y)


def points(batch_size):
    return {"x": torch.randn(batch_size, 10), "y": torch.randn(batch_size, 6)}


def lora(model):
    import peft

    # Adapters that start at zero would hide a wrong gradient in their other half.
    adapters = peft.LoraConfig(
        r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, adapters)
