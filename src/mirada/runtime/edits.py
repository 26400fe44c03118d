"""Which edits to a network the kernels can take."""

import torch
from torch import nn

from mirada.errors import InputError

Shapes = dict[str, torch.Size]


def parameter_shapes(network: nn.Module) -> Shapes:
    return {name: parameter.shape for name, parameter in network.named_parameters(remove_duplicate=False)}


def check_edits(network: nn.Module, loaded: Shapes) -> None:
    """Only a feed-forward layer may change size, as nothing else depends on that. Recording checks that it fits."""
    for name, parameter in network.named_parameters(remove_duplicate=False):
        if parameter.is_meta or parameter.layout != torch.strided or not parameter.numel():
            raise InputError(f"The parameter {name} must be a dense tensor with values")
        before = loaded.get(name, parameter.shape)
        if parameter.shape != before and (".feed_forward." not in name or parameter.ndim != len(before)):
            raise InputError(f"The parameter {name} is {list(parameter.shape)}, but the model needs {list(before)}")
