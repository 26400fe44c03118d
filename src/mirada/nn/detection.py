"""DETR (Carion et al. 2020): a convolutional network sees the picture, and an encoder-decoder finds objects in it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirada.nn.block import PostNormBlock, Stack
from mirada.nn.heads import Dense, Head
from mirada.nn.multi_head import MultiHeadAttention, merge_heads, split_heads


class FrozenNorm(nn.Module):
    """Batch norm with its statistics fixed, which is only a scale and a shift for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.running_var = (nn.Parameter(torch.ones(channels), False) for _ in range(2))
        self.bias, self.running_mean = (nn.Parameter(torch.zeros(channels), False) for _ in range(2))

    def forward(self) -> tuple[Tensor, Tensor]:
        scale = self.weight.float() * (self.running_var.float() + 1e-5).rsqrt()
        return scale, self.bias - self.running_mean * scale


class Convolution(nn.Module):
    """The norm is folded into the filters, which are far smaller than the pictures that they make."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(outputs, inputs, size, size)))
        self.norm, self.stride = FrozenNorm(outputs), stride

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.norm()
        filters = (self.weight * scale[:, None, None, None]).to(x.dtype)
        return F.conv2d(x, filters, shift.to(x.dtype), self.stride, padding=filters.shape[-1] // 2)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow = outputs // 4
        steps = Convolution(inputs, narrow, 1), Convolution(narrow, narrow, 3, stride), Convolution(narrow, outputs, 1)
        self.steps = nn.ModuleList(steps)
        self.shortcut = Convolution(inputs, outputs, 1, stride) if inputs != outputs or stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        narrow, look, widen = self.steps
        return widen(look(narrow(x).relu_()).relu_()).add_(self.shortcut(x) if self.shortcut else x).relu_()


class ResNet(nn.Module):
    """He et al. 2016. [batch, 3, y, x] -> [batch, widths[-1], y / 32, x / 32]"""

    def __init__(self, depths: Sequence[int], widths: Sequence[int] = (256, 512, 1024, 2048), stem: int = 64) -> None:
        super().__init__()
        self.stem, self.stages = Convolution(3, stem, 7, stride=2), nn.Sequential()
        for depth, inputs, width in zip(depths, [stem, *widths], widths, strict=False):
            first = Bottleneck(inputs, width, stride=2 if self.stages else 1)
            self.stages.append(nn.Sequential(first, *(Bottleneck(width, width, 1) for _ in range(depth - 1))))

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.stem(pixels.contiguous(memory_format=torch.channels_last))
        return self.stages(F.max_pool2d(x, 3, stride=2, padding=1).relu_())


def grid_encoding(rows: int, columns: int, width: int) -> Tensor:
    """Sinusoidal positions in a picture, [row × column, width]: half for how far down, half for how far across."""

    def along(count: int) -> Tensor:
        dimensions = torch.arange(width // 2)
        angles = torch.arange(1, count + 1)[:, None] * (2 * math.pi / count) / 10_000 ** (4 * (dimensions // 2) / width)
        return torch.where(dimensions % 2 == 0, angles.sin(), angles.cos())

    return torch.cat([along(rows).repeat_interleave(columns, dim=0), along(columns).repeat(rows, 1)], dim=1)


class DetrAttention(MultiHeadAttention):
    """Its keys and values have an input each, since position embeddings go into the keys but not into the values."""

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:  # type: ignore[override]
        projected = self.query(queries), self.key(keys), self.value(values)
        heads = self.dot_product(*(split_heads(x, self.config.head_size) for x in projected))
        return self.dropout(self.output(merge_heads(heads)))


class DetrBlock(PostNormBlock):
    """It adds position embeddings anew before each attention."""

    def forward(  # type: ignore[override]
        self, x: Tensor, positions: Tensor, memory: Tensor | None = None, memory_keys: Tensor | None = None
    ) -> Tensor:
        placed = x + positions
        x = self.attention_norm(x + self.attention(placed, placed, x))
        if self.cross_attention:
            x = self.cross_attention_norm(x + self.cross_attention(x + positions, memory_keys, memory))
        return self.feed_forward_norm(x + self.feed_forward(x))


class DetrStack(Stack):
    embedding: Any

    def __init__(self, blocks: Sequence[nn.Module], norm: nn.Module | None = None) -> None:
        super().__init__(nn.Identity(), blocks, norm)
        self.embedding = None  # it is given vectors

    def forward(self, x: Tensor, positions: Tensor, **memory: Tensor) -> Tensor:  # type: ignore[override]
        for block in self.blocks:
            x = block(x, positions, **memory)
        return self.norm(x) if self.norm else x


class Detector(nn.Module):
    """The decoder starts from zeros, and each of its learned queries ends up describing one object, or none."""

    def __init__(
        self, backbone: ResNet, projection: nn.Linear, encoder: Stack, decoder: Stack, queries: int, labels: int
    ) -> None:
        super().__init__()
        self.backbone, self.projection, self.encoder, self.decoder = backbone, projection, encoder, decoder
        width = projection.out_features
        self.queries = nn.Parameter(nn.init.normal_(torch.empty(queries, width)))
        box = Head(Dense(width, width, "relu"), Dense(width, width, "relu"), nn.Linear(width, 4))
        self.heads: Any = nn.ModuleDict({"objects": Head(nn.Linear(width, labels + 1)), "boxes": box})

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, 3, y, x] -> logits [batch, query, label or none], and each box's centre and size, from 0 to 1."""
        queries = self.queries.expand(len(pixels), -1, -1)
        hidden = self.describe_objects(torch.zeros_like(queries), queries, *self.picture_tokens(pixels))
        return self.heads["objects"](hidden), self.heads["boxes"](hidden).sigmoid()

    def picture_tokens(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The picture's features [batch, token, channel], and their position embeddings [token, width]."""
        features = self.backbone(pixels)
        positions = grid_encoding(features.shape[-2], features.shape[-1], self.projection.out_features)
        return features.flatten(-2).mT, positions.to(features)

    def describe_objects(self, zeros: Tensor, queries: Tensor, features: Tensor, positions: Tensor) -> Tensor:
        memory = self.encoder(self.projection(features), positions)
        return self.decoder(zeros, queries, memory=memory, memory_keys=memory + positions)
