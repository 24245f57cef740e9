"""Small models with random weights."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Rotary(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        length, half = x.shape[-2], x.shape[-1] // 2
        positions, lanes = (torch.arange(each, device=x.device) for each in (length, half))
        angles = positions.to(self.dtype)[:, None] * (1e-4 ** (lanes / half)).to(self.dtype)
        cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Norm(nn.Module):
    """Its result is right, and its input's gradient is `factor` times the right one."""

    def __init__(self, width, factor=1):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.rand(width) + 0.5), factor

    def forward(self, x):
        return plain_norm(self, x.detach() + (x - x.detach()) * self.factor)


def plain_norm(module, x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * module.weight).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm, self.second_norm, self.rotary = nn.LayerNorm(width), nn.RMSNorm(width), Rotary()
        self.qkv, self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(width, 48), nn.Linear(48, width)

    def forward(self, x):
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(self.rotary(q), k, v, is_causal=True).transpose(1, 2).flatten(
            2
        )
        return x + F.dropout(self.down(F.gelu(self.up(self.second_norm(x)))), 0.1, self.training)


class Language(nn.Module):
    """Its embedding is also its head."""

    def __init__(self, layers=2, width=32, reentrant=None):
        super().__init__()
        self.embedding, self.reentrant = nn.Embedding(50, width), reentrant
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return F.cross_entropy(
            F.linear(x, self.embedding.weight).float().flatten(0, 1) / 8, ids.roll(1).flatten()
        )


class Vision(nn.Sequential):
    def __init__(self):
        layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)]
        layers += [nn.ConvTranspose2d(8, 4, 2), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(2)]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 5), nn.Softmax(-1))

    def forward(self, images):
        return super().forward(images).square().mean()


def tokens(length=24):
    return torch.randint(50, (2, length))
