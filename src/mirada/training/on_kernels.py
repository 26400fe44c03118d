"""Layers in float32 on Mirada's kernels, where those are quicker than PyTorch's."""

from typing import Any

import torch
from torch import Tensor, nn

from mirada.efficient_attention import AttentionConfig
from mirada.kernels.rowwise import NORM, ROTATE
from mirada.kernels.target import CPU
from mirada.kernels.training import adamw, attention, matmul, rowwise
from mirada.kernels.training.launch import openmp, prepare, suits_kernels
from mirada.nn import DotProductAttention, RotaryPositions

# PyTorch's products are those of MKL, which is tuned for Intel's processors. Ours are known to win only on AMD's,
# and only where a matrix is large enough to repay a call from Python.
PRODUCTS_WIN, FEWEST_WEIGHTS = CPU.startswith("znver"), 2**18


def use_kernels(network: nn.Module) -> None:
    """For a network on the CPU. What it needs is compiled now, before a run's clock starts."""
    if not openmp():
        return
    prepare(adamw.ADAMW)
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = KernelLinear
        if isinstance(module, KernelLinear) and module.gains:
            prepare(matmul.MULTIPLY, matmul.FLIP)
        if isinstance(module, DotProductAttention):
            prepare(attention.FORWARD, attention.BACKWARD)
        if isinstance(module, RotaryPositions):
            prepare(ROTATE)
        if _is_frozen_norm(module):
            prepare(NORM, rowwise.NORM_BACKWARD)


class KernelLinear(nn.Linear):
    @property
    def gains(self) -> bool:
        sizes = self.out_features, self.in_features
        has_values = type(self.weight) is nn.Parameter  # and not a stand-in for a rounded matrix
        return PRODUCTS_WIN and has_values and matmul.fits(*sizes) and sizes[0] * sizes[1] >= FEWEST_WEIGHTS

    def forward(self, x: Tensor) -> Tensor:
        if self.gains and x.ndim == 2 and suits_kernels(x):
            return _Linear.apply(x.contiguous(), self.weight, self.bias)
        return super().forward(x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul.times_transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), g, (for_x, for_weight, for_bias) = ctx.saved_tensors, g.contiguous(), ctx.needs_input_grad
        dx = matmul.times(g, weight) if for_x else None
        return dx, matmul.transposed_times(g, x) if for_weight else None, g.sum(0) if for_bias else None


def normed(norm: Any, x: Tensor) -> Tensor:
    """On a CPU, PyTorch puts an RMS norm together from several operations."""
    if _is_frozen_norm(norm) and x.ndim == 2 and suits_kernels(x):
        return _FrozenNorm.apply(x.contiguous(), norm.weight, norm.eps)
    return type(norm).forward(norm, x)


def _is_frozen_norm(norm: nn.Module) -> bool:
    return type(norm) is nn.RMSNorm and bool(norm.eps) and norm.weight is not None and not norm.weight.requires_grad


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rowwise.rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return rowwise.rms_norm_gradient(x, weight, ctx.eps, dy.contiguous()), None, None


class KernelRotation(torch.autograd.Function):
    """The gradient turns back by the same angles."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forwards: Tensor, backwards: Tensor) -> Tensor:
        ctx.backwards = backwards
        return rowwise.rotated(x.contiguous(), forwards)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return rowwise.rotated(dy.contiguous(), ctx.backwards), None, None


def is_plain(config: AttentionConfig, longest: int) -> bool:
    """Whether the kernel knows this kind of attention."""
    sees_all = not config.sparse or (config.mask.window or 0) >= longest
    return sees_all and not config.linear and not config.softcap


class KernelAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attending: attention.Attending, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (y, log_sums), ctx.attending = attending.forward(q, k, v), attending
        ctx.save_for_backward(q, k, v, y, log_sums)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, y, log_sums = ctx.saved_tensors
        return None, *ctx.attending.backward(q, k, v, y, log_sums, dy.contiguous())
