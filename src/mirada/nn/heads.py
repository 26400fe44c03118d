"""The small layers on top of a stack that turn hidden states into a task's scores."""

from typing import Any

import torch
from torch import Tensor, nn

from mirada.nn.layers import Embedding, Linear
from mirada.ops import PLAIN, Ops, Rows


def output_layer(tokens: Embedding, *, tied: bool, bias: bool = False) -> Linear:
    """Scores each word. If `tied`, a word's score is the dot product with its own embedding."""
    vocabulary, width = tokens.weight.shape
    layer = Linear(width, vocabulary, bias=bias)
    if tied:
        layer.weight = tokens.weight
    return layer


class Head(nn.Sequential):
    """Layers in a row. They score every token, or with `pooling`, one vector that stands for the whole sequence."""

    def __init__(self, *layers: nn.Module, pooling: str | None = None) -> None:
        super().__init__(*layers)
        self.pooling = pooling

    def forward(self, x: Rows, *, ops: Ops = PLAIN) -> Rows:
        for layer in self:
            x = layer(x, ops=ops)
        return x

    def pool(self, hidden: Any) -> Tensor:
        """[..., token, width] -> what the layers read"""
        hidden = torch.as_tensor(hidden)
        if self.pooling == "first and mean":
            return torch.cat([hidden[..., 0, :], hidden[..., 1:, :].mean(-2)], dim=-1)
        return hidden[..., {"first": 0, "last": -1}[self.pooling], :] if self.pooling else hidden
