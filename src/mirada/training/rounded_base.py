"""A frozen base model in int8 or int4, under LoRA's changes in float32, as in QLoRA (Dettmers et al. 2023).

The base is loaded as for inference, so it has the same rounding and shares the cache of packed weights. Its matrices
then stand in for the parameters of the network in training, which never get values of their own.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirada.backends.cpu import CpuBackend
from mirada.checkpoints import Checkpoint
from mirada.engine.placement import Placement
from mirada.kernels.formats import GroupedMatrix
from mirada.kernels.formats.rotation import RotatedMatrix
from mirada.kernels.training.launch import launch, prepare
from mirada.kernels.training.rounded import RoundedProducts
from mirada.nn import GatedFeedForward, Stack
from mirada.tasks.loaded import LoadedModel
from mirada.training.lora import Adapted


def use_rounded_base(network: nn.Module, checkpoint: Checkpoint, placement: Placement) -> None:
    """Turns the parameters that inference holds rounded, and its tables, into `RoundedWeight`s."""
    original = Checkpoint(checkpoint.source)  # `checkpoint` may have a new head, which has no values yet
    original.name = checkpoint.name
    backend = LoadedModel(original, placement).weights.backend
    assert isinstance(backend, CpuBackend)
    theirs = {path: layer.weight for path, layer in _layers(original.network)}
    for path, layer in _layers(network):
        matrix, table = backend.held(theirs[path])
        if isinstance(matrix, RotatedMatrix) or (type(layer) is nn.Embedding and table is not None):
            layer.weight.__class__ = RoundedWeight
            layer.weight.table = table
            if isinstance(matrix, RotatedMatrix):
                layer.weight.products = RoundedProducts(matrix, gives_logits=layer is getattr(network, "head", None))
                prepare(*layer.weight.products.kernels())
    for module in network.modules():
        if isinstance(module, Adapted) and isinstance(module.weight, RoundedWeight):
            module.forward = partial(_adapted, module)  # type: ignore[method-assign]
        elif type(module) is GatedFeedForward and "forward" not in vars(module):
            module.forward = partial(_gated, module)  # type: ignore[method-assign]


def _layers(network: nn.Module) -> Iterator[tuple[tuple[int, str], Any]]:
    """Under names that a new head doesn't change, though it makes a decoder's stack an encoder."""
    parts = [module for module in network.modules() if isinstance(module, Stack)]
    for number, part in enumerate([*parts, network.head] if hasattr(network, "head") else parts):
        for path, layer in part.named_modules():
            if isinstance(layer, nn.Linear) or type(layer) is nn.Embedding:
                yield (number, path), layer


class RoundedWeight(nn.Parameter):
    """Whatever layer multiplies by it, or looks rows up in it, reaches the kernels. Its own values are NaN."""

    products: RoundedProducts
    table: Tensor | None  # as stored, unless look-ups read the packed matrix

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            x, weight, bias = (*args, None)[:3]
            if hasattr(weight, "products"):
                return _Product.apply(x, weight.products, bias, None, None)
        if func is F.embedding:
            return args[1].rows(args[0])
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})

    def rows(self, ids: Tensor) -> Tensor:
        if self.table is not None:
            return F.embedding(ids, self.table).float()
        matrix, ids = self.products.matrix, ids.long().contiguous()
        if not isinstance(matrix, GroupedMatrix) or not bool(((ids >= 0) & (ids < matrix.outputs)).all()):
            raise IndexError("An id is outside the model's table")
        (kernel, arguments), y = matrix.look_up(), torch.empty(*ids.shape, matrix.inputs, dtype=torch.float32)
        launch(kernel, rows=ids.numel(), block=16, ids=ids, y=y, scale=1.0, **arguments)
        return y


def _adapted(layer: Any, x: Tensor) -> Tensor:
    return _Product.apply(x, layer.weight.products, layer.bias, layer.narrow, layer.widen)


class _Product(torch.autograd.Function):
    """x Wᵀ + bias + x Aᵀ Bᵀ. Only A's gradient needs x, and 16 bits of it are plenty for that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, products: RoundedProducts, bias: Tensor | None, a: Any, b: Any) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        y, ctx.products, ctx.shape = products.forward(rows, bias), products, x.shape
        if a is not None:
            y.addmm_(narrowed := rows @ a.T, b.T)
            ctx.save_for_backward(a, b, rows.bfloat16(), narrowed)
        return y if x.ndim == 2 else y.unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        g, products, dx, da, db = g.reshape(-1, g.shape[-1]).contiguous(), ctx.products, None, None, None
        left, right = g.sum(1, keepdim=True), products.means[None]  # all that is of low rank is added in one product
        if saved := ctx.saved_tensors:
            a, b, rows, narrowed = saved
            widened = g @ b
            da, db = widened.T @ rows.float(), (narrowed.T @ g).T
            left, right = torch.cat([widened, left], 1), torch.cat([a, right])
        if ctx.needs_input_grad[0]:  # the first block's input doesn't
            dx = products.backward(g).addmm_(left, right)
            dx = dx.index_add_(1, products.outliers, g @ products.outlier_weights).view(ctx.shape)
        return dx, None, g.sum(0) if ctx.needs_input_grad[2] else None, da, db


def _gated(layer: GatedFeedForward, x: Tensor) -> Tensor:
    return layer.dropout(layer.down(_Gate.apply(layer.gate(x), layer.up(x), layer.activation)))


class _Gate(torch.autograd.Function):
    """activation(gate) × up. These are a block's widest tensors, so it keeps two in 16 bits, and not three in 32."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(gate.bfloat16(), up.bfloat16())
        ctx.activation = activation
        return activation(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = (each.float() for each in ctx.saved_tensors)
        with torch.enable_grad():
            opening = ctx.activation(gate.requires_grad_())
        return *torch.autograd.grad(opening, gate, up.mul_(g)), opening.detach().mul_(g), None
