"""The values that new parameters start from, and how fast each parameter learns."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mirada import nn

VECTOR_SIZE = 0.1  # of the changes that matter to a bias or a norm's weight
POOLER_PACE = 0.1  # of a head's hidden layer. Its inputs start all alike, so at full pace its tanh saturates for good
CELL_SIZE = 0.6  # of a recurrent cell's matrices, beside others: a new state then fades, and does not explode


class Role(NamedTuple):
    kind: str  # "matrix" inside a block, "table" of embeddings, "head", or "vector"
    size: float  # how large its numbers typically are
    mean: float = 0.0
    starts_still: bool = False  # at its mean, with no noise
    pace: float = 1.0  # of a matrix, beside the others

    def drawn(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """The same in every process, whatever was drawn before."""
        if self.starts_still:
            return torch.full(shape, self.mean)
        noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
        return torch.from_numpy(noise).mul_(self.size)


def roles(network: torch.nn.Module) -> dict[str, Role]:
    """Each sublayer's last matrix starts at zero, so a new block passes its input on, and depth is no obstacle."""
    if isinstance(network, nn.RecurrentEncoderDecoder):
        return {name: _recurrent_role(name, parameter) for name, parameter in network.named_parameters()}
    paths = [id(each) for _, each in network.named_parameters(remove_duplicate=False)]
    scorers = {id(module.weight) for module in network.modules() if isinstance(module, nn.Linear)}
    tables = [id(module.weight) for module in network.modules() if isinstance(module, nn.Embedding)]
    # A table that also scores words must be small, unless the network scales those scores down itself.
    small_tables = bool(scorers & set(tables)) and getattr(network, "head_scale", 1) == 1

    def role(name: str, parameter: Tensor) -> Role:
        path, _, attribute = name.rpartition(".")
        owner, width = network.get_submodule(path), parameter.shape[-1]
        if parameter.ndim == 1:
            return Role("vector", VECTOR_SIZE, mean=float(attribute != "bias"), starts_still=True)
        if not isinstance(owner, nn.Linear):
            small = small_tables and not isinstance(owner, nn.RelativeBias)
            return Role("table", width**-0.5 if small else 1.0)
        if ".blocks." not in name:
            last = path == "head" or (path.startswith("heads.") and network.get_submodule(path[:-2])[-1] is owner)  # type: ignore[index]
            still, pooler = last and paths.count(id(parameter)) == 1, path.startswith("heads.") and not last
            return Role("head", width**-0.5, starts_still=still, pace=POOLER_PACE if pooler else 1.0)
        pace, sublayer = 1.0, network.get_submodule(path.rpartition(".")[0])
        if isinstance(sublayer, nn.MultiHeadAttention) and owner is sublayer.query:
            pace = sublayer.config.head_size**-0.5 / sublayer.config.scale  # T5 has no 1 / √size, and small queries
        last = attribute == "widen" or (attribute == "weight" and path.endswith((".output", ".down")))
        return Role("matrix", pace * width**-0.5, starts_still=last, pace=pace)

    return {name: role(name, parameter) for name, parameter in network.named_parameters()}


def _recurrent_role(name: str, parameter: Tensor) -> Role:
    size = parameter.shape[-1] ** -0.5
    if parameter.ndim == 1:
        return Role("vector", VECTOR_SIZE, starts_still=True)
    if name.endswith((".tokens.weight", ".v.weight")):
        return Role("table", size)
    return Role("matrix", size * (CELL_SIZE if ".weight_" in name else 1))
