"""A frozen base model in int8 or int4, under LoRA's changes in float32, as in QLoRA (Dettmers et al. 2023).

The base is loaded as for inference, so it has the same rounding and shares the cache of packed weights. Its matrices
then stand in for the parameters of the network in training, which never get values of their own.
"""

from collections.abc import Iterator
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
from mirada.kernels.training import rowwise
from mirada.kernels.training.launch import empty, launch, prepare
from mirada.kernels.training.rounded import RoundedProducts
from mirada.nn import GatedFeedForward, Stack
from mirada.nn.feed_forward import activation_name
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
        if isinstance(matrix, RotatedMatrix) or (matrix is None and table is not None):
            layer.weight.__class__ = RoundedWeight
            layer.weight.table = table
            if isinstance(matrix, RotatedMatrix):
                layer.weight.products = RoundedProducts(matrix, gives_logits=layer is getattr(network, "head", None))
                prepare(*layer.weight.products.kernels())
    for module in network.modules():
        if _is_adapted(module):
            module.forward = partial(_adapted, module)
        elif type(module) is GatedFeedForward and "forward" not in vars(module):  # the last skips rows instead
            activation = activation_name(module.activation) or ""
            if activation in rowwise.GATE_ACTIVATIONS and _is_adapted(module.down):
                module.forward = partial(_gated, module, activation)  # type: ignore[method-assign]
                prepare(rowwise.GATE, rowwise.GATE_BACKWARD)


def _is_adapted(module: nn.Module) -> bool:
    return isinstance(module, Adapted) and isinstance(module.weight, RoundedWeight)


def _layers(network: nn.Module) -> Iterator[tuple[tuple[int, str], Any]]:
    """Under names that a new head doesn't change, though it makes a decoder's stack an encoder."""
    parts: list[Any] = [module for module in network.modules() if isinstance(module, Stack)]
    parts += [network.head] if hasattr(network, "head") else []
    for number, part in enumerate(parts):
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
            x, weight, bias = args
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
        (kernel, arguments), y = matrix.look_up(), empty(*ids.shape, matrix.inputs)
        launch(kernel, rows=ids.numel(), block=16, ids=ids, y=y, scale=1.0, **arguments)
        return y


def _adapted(layer: Any, x: Tensor) -> Tensor:
    return _Product.apply(x, layer.weight.products, layer.bias, layer.narrow, layer.widen)


def _gated(layer: Any, activation: str, x: Tensor) -> Tensor:
    down = layer.down
    arguments = down.weight.products, down.bias, down.narrow, down.widen
    return layer.dropout(_GatedProduct.apply(layer.gate(x), layer.up(x), activation, *arguments))


class _Product(torch.autograd.Function):
    """x Wᵀ + bias + x Aᵀ Bᵀ, where only A and B learn. A's gradient needs x, and 16 bits of it are plenty."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, products: RoundedProducts, bias: Tensor | None, a: Any, b: Any) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        y, ctx.products, ctx.shape = products.forward(rows, bias), products, x.shape
        if a is not None:
            y.addmm_(narrowed := rows @ a.T, b.T)
            if "in_16_bits" not in vars(x):  # queries, keys and values share one copy
                vars(x)["in_16_bits"] = rows.bfloat16()
            ctx.save_for_backward(a, b, narrowed, vars(x)["in_16_bits"])
        return y if x.ndim == 2 else y.unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        g = g.reshape(-1, g.shape[-1]).contiguous()
        if not (saved := ctx.saved_tensors):
            return _input_gradient(ctx.products, g).view(ctx.shape), None, None, None, None
        a, b, narrowed, rows = saved
        widened = g @ b
        dx = _input_gradient(ctx.products, g, widened, a).view(ctx.shape) if ctx.needs_input_grad[0] else None
        return dx, None, None, widened.T @ empty(*rows.shape).copy_(rows), (narrowed.T @ g).T


class _GatedProduct(torch.autograd.Function):
    """`_Product` of activation(gate) × up. Those are a block's widest tensors, so it keeps only two, in 16 bits."""

    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, activation: str, products: RoundedProducts, bias: Any, a: Tensor, b: Tensor
    ) -> Tensor:
        hidden, kept = rowwise.gated(gate, up, activation)
        ctx.save_for_backward(a, b, narrowed := hidden @ a.T, kept)
        ctx.activation, ctx.products = activation, products
        return products.forward(hidden, bias).addmm_(narrowed, b.T)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, narrowed, kept), g = ctx.saved_tensors, g.contiguous()
        hidden = _input_gradient(ctx.products, g, widened := g @ b, a)
        gate, up = rowwise.gated_gradient(kept, hidden, ctx.activation)
        return gate, up, None, None, None, widened.T @ hidden, (narrowed.T @ g).T


def _input_gradient(products: RoundedProducts, g: Tensor, widened: Tensor | None = None, a: Any = None) -> Tensor:
    """g W + g B A. The mean weights are of low rank too, and are added in the same pass as LoRA's change."""
    left, right = g.sum(1, keepdim=True), products.means[None]
    if widened is not None:
        left, right = torch.cat([widened, left], 1), torch.cat([a, right])
    return products.backward(g).addmm_(left, right).index_add_(1, products.outliers, g @ products.outlier_weights)
