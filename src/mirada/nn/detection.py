"""DETR (Carion et al. 2020): a convolutional network sees the picture, and an encoder-decoder finds objects in it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirada.nn.heads import Head
from mirada.nn.layers import Linear, parameter
from mirada.nn.positions import grid_encoding
from mirada.nn.stack import Stack
from mirada.ops import PLAIN, Ops, Rows


class FrozenNorm(nn.Module):
    """Batch norm with its statistics fixed, which is only a scale and a shift for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.running_var = (parameter(channels, mean=1.0).requires_grad_(False) for _ in range(2))
        self.bias, self.running_mean = (parameter(channels).requires_grad_(False) for _ in range(2))

    def forward(self) -> tuple[Tensor, Tensor]:
        scale = self.weight.float() * (self.running_var.float() + 1e-5).rsqrt()
        return scale, self.bias - self.running_mean * scale


class Convolution(nn.Module):
    """The norm is folded into the filters, which are far smaller than the pictures that they make."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs, size, size, std=(inputs * size * size) ** -0.5)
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


class Detector(nn.Module):
    """The decoder starts from zeros, and each of its learned queries ends up describing one object, or none."""

    def __init__(
        self, backbone: ResNet, projection: Linear, encoder: Stack, decoder: Stack, queries: int, labels: int
    ) -> None:
        super().__init__()
        self.backbone, self.projection, self.encoder, self.decoder = backbone, projection, encoder, decoder
        width = len(projection.weight)
        self.queries = parameter(queries, width, std=1.0)
        box = Head(*(Linear(width, width, activation="relu") for _ in range(2)), Linear(width, 4))
        self.heads: Any = nn.ModuleDict({"objects": Head(Linear(width, labels + 1)), "boxes": box})

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, 3, y, x] -> logits [batch, query, label or none], and each box's centre and size, from 0 to 1."""
        features, places = self.look(pixels)
        memory = self.encoder(self.projection(features), places=places)
        queries = self.queries.expand(len(pixels), -1, -1)
        hidden = self.hidden(torch.zeros_like(queries), queries, memory, places, ops=PLAIN)
        return self.heads["objects"](hidden), self.heads["boxes"](hidden).sigmoid()

    def look(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The picture as tokens [batch, token, channel], and their positions [token, width]."""
        features = self.backbone(pixels)
        places = grid_encoding(features.shape[-2], features.shape[-1], len(self.projection.weight))
        return features.flatten(-2).mT, places.to(features)

    def remember(self, features: Rows, places: Rows, *, ops: Ops) -> None:
        self.decoder.remember(self.encoder(self.projection(features, ops=ops), places=places, ops=ops), places, ops=ops)

    def hidden(self, zeros: Rows, queries: Rows, memory: Rows = None, memory_places: Rows = None, *, ops: Ops) -> Rows:
        return self.decoder(zeros, memory=memory, places=queries, memory_places=memory_places, ops=ops)
