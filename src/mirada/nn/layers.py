"""The layers that treat each token by itself."""

import torch
from torch import Tensor, nn

from mirada.errors import InputError
from mirada.ops import PLAIN, Ops, Rows
from mirada.ops.plain import ACTIVATIONS


def parameter(*shape: int, std: float = 0.0, mean: float = 0.0) -> nn.Parameter:
    values = torch.empty(shape)
    if not values.is_meta:  # a network that is built to be loaded has no values yet
        values.normal_(mean, std)
    return nn.Parameter(values)


class Linear(nn.Module):
    """activation(x Wᵀ + b). A gate (`times`) and a residual (`plus`) are applied in the same pass."""

    overflows_float16 = False  # such a layer keeps float32 when the rest of the network has 16 bits

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = True, activation: str | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if activation is not None and activation not in ACTIVATIONS:
            raise InputError(f"Unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")
        self.weight = parameter(outputs, inputs, std=inputs**-0.5)
        self.bias = parameter(outputs) if bias else None
        self.activation, self.dropout = activation, dropout

    def forward(self, x: Rows, *, times: Rows = None, plus: Rows = None, ops: Ops = PLAIN) -> Rows:
        dropout = self.dropout if self.training else 0.0
        return ops.linear(
            x, self.weight, self.bias, activation=self.activation, dropout=dropout, times=times, plus=plus
        )

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.weight.shape[0]}" + (f", {self.activation}" if self.activation else "")


class Embedding(nn.Module):
    """A learned vector for each id."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(count, width, std=width**-0.5)

    def forward(self, ids: Rows, *, scale: float = 1.0, plus: Rows = None, ops: Ops = PLAIN) -> Rows:
        return ops.embed(ids, self.weight, scale=scale, plus=plus)

    def extra_repr(self) -> str:
        return "{} × {}".format(*self.weight.shape)


class LayerNorm(nn.Module):
    """(x − mean) / √(variance + ε) × weight + bias, over each token's `width` numbers."""

    centre = True

    def __init__(self, width: int, eps: float = 1e-5, *, bias: bool = True) -> None:
        super().__init__()
        self.weight = parameter(width, mean=1.0)
        self.bias: Tensor | None = parameter(width) if bias else None
        self.eps = eps

    def forward(self, x: Rows, *, ops: Ops = PLAIN) -> Rows:
        return ops.norm(x, self.weight, self.bias, self.eps, self.centre)

    def extra_repr(self) -> str:
        return str(len(self.weight))


class RMSNorm(LayerNorm):
    """x / √(mean(x²) + ε) × weight: a layer norm that neither centres nor shifts."""

    centre = False

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__(width, eps, bias=False)


class FeedForward(nn.Module):
    """activation(x W₁ + b₁) W₂ + b₂. If `gated`, the hidden layer is activation(x W_gate) × (x W₁) instead."""

    def __init__(
        self,
        width: int,
        hidden: int,
        activation: str = "relu",
        *,
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.gate = Linear(width, hidden, bias=bias, activation=activation) if gated else None
        self.up = Linear(width, hidden, bias=bias, activation=None if gated else activation)
        self.down = Linear(hidden, width, bias=bias, dropout=dropout)

    def forward(self, x: Rows, *, times: Rows = None, plus: Rows = None, ops: Ops = PLAIN) -> Rows:
        gate = self.gate(x, ops=ops) if self.gate else None
        hidden = self.up(x, times=gate, ops=ops)  # [..., token, hidden]
        return self.down(hidden, times=times, plus=plus, ops=ops)
