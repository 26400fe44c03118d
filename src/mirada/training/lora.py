"""LoRA (Hu et al. 2021): a matrix stays as it is, and learns a change of low rank, W + B A."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mirada.nn import Block, Linear
from mirada.nn.layers import parameter
from mirada.ops import PLAIN, Rows
from mirada.training.cluster import whole


class Adapted(Linear):
    """W + B A is formed only to save it. A step takes x Aᵀ Bᵀ instead, which needs no gradient as large as W."""

    def __init__(self, layer: Linear, rank: int) -> None:
        nn.Module.__init__(self)
        self.weight, self.bias = layer.weight, layer.bias
        self.activation, self.dropout = layer.activation, layer.dropout
        outputs, inputs = layer.weight.shape
        self.narrow, self.widen = parameter(rank, inputs), parameter(outputs, rank)  # A and B

    def forward(self, x: Rows, *, times: Rows = None, plus: Rows = None, ops: Any = PLAIN) -> Rows:
        y = ops.linear(x, self.weight, self.bias, plus=F.linear(F.linear(x, self.narrow), self.widen))
        return ops.finish(y, self.activation, self.dropout if self.training else 0.0, times, plus)

    def merged(self) -> Tensor:
        return whole(self.weight).float().addmm(whole(self.widen), whole(self.narrow))


def adapt(network: nn.Module, rank: int) -> None:
    """Every linear layer in a block gets a change to learn. Of all else, only a task's own head still learns."""
    for name, each in network.named_parameters():
        each.requires_grad &= name.startswith("heads.")
    for block in [module for module in network.modules() if isinstance(module, Block)]:
        for name, layer in list(block.named_modules()):
            if isinstance(layer, Linear):
                block.set_submodule(name, Adapted(layer, rank))
