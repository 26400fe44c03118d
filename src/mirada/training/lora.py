"""LoRA (Hu et al. 2021): a matrix stays as it is, and learns a change of low rank, W + B A."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirada.nn import Block, Linear
from mirada.training.cluster import whole
from mirada.training.on_kernels import KernelLinear


class Adapted(KernelLinear):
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


def block_layers(network: nn.Module) -> list[str]:
    """The paths of the linear layers in the blocks."""
    blocks = [(path, module) for path, module in network.named_modules() if isinstance(module, Block)]
    return [name for path, block in blocks for name, x in block.named_modules(prefix=path) if isinstance(x, Linear)]


def adapt(network: nn.Module, rank: int, layers: list[str] | None = None) -> None:
    """These layers, or all in the blocks, get a change to learn. Of all else, only a task's own head still learns."""
    for name, each in network.named_parameters():
        each.requires_grad &= name.startswith("heads.")
    for path in block_layers(network) if layers is None else layers:
        network.set_submodule(path, Adapted(cast(Linear, network.get_submodule(path)), rank))
