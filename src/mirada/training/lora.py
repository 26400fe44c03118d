"""LoRA (Hu et al. 2021): a matrix stays as it is, and learns a change of low rank, W + B A."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirada.nn import Block, Linear
from mirada.training.cluster import whole


class Adapted(Linear):
    """W + B A is formed only to save it. A step takes x Aᵀ Bᵀ instead, which needs no gradient as large as W."""

    def __init__(self, layer: Linear, rank: int) -> None:
        nn.Module.__init__(self)
        self.weight, self.bias = layer.weight, layer.bias
        self.out_features, self.in_features = layer.weight.shape
        self.narrow = nn.Parameter(torch.zeros(rank, self.in_features))  # A
        self.widen = nn.Parameter(torch.zeros(self.out_features, rank))  # B

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(x, self.narrow), self.widen)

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
