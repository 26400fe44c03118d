"""A step reads few of an embedding's rows, so its gradient stays from step to step, and only those are cleared."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

FEWEST_WEIGHTS = 2**22  # of a table; a smaller gradient is made anew in a moment


class LookedUp:
    """For one process. With several, the others' rows would be in the gradient too."""

    def __init__(self, table: nn.Embedding) -> None:
        self._gradient = table.weight.grad = torch.zeros_like(table.weight)
        self._is_read = torch.zeros(len(table.weight), dtype=torch.bool)
        table.sparse = True  # autograd then adds the rows to the dense gradient that is there
        table.register_forward_pre_hook(self._note)

    def rows(self) -> Tensor:
        """All of the gradient that may not be 0."""
        return self._gradient.index_select(0, self._is_read.nonzero()[:, 0])

    def clear(self) -> None:
        self._gradient.index_fill_(0, self._is_read.nonzero()[:, 0], 0)
        self._is_read.zero_()

    def _note(self, table: nn.Module, arguments: Any) -> None:
        if table.training:
            self._is_read[arguments[0]] = True


def looked_up(network: nn.Module) -> dict[Tensor, LookedUp]:
    """For the large tables on the CPU that learn, and that are no output layer as well."""
    owners = Counter[Tensor](each for module in network.modules() for each in module.parameters(recurse=False))
    tables = (module for module in network.modules() if type(module) is nn.Embedding and owners[module.weight] == 1)
    return {
        table.weight: LookedUp(table)
        for table in tables
        if table.weight.requires_grad and table.weight.is_cpu and table.weight.numel() >= FEWEST_WEIGHTS
    }
