"""Muon for the blocks' matrices, and AdamW for all else.

The state is a flat dict of this process's rows, so one checkpoint format serves every number of processes. PyTorch's
optimiser classes aren't used: they import its compiler, which takes over a second, and its Muon works in bfloat16,
which many CPUs only emulate.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from mirada.engine.placement import QUANTISED
from mirada.kernels.training import adamw as kernel
from mirada.kernels.training.launch import suits_kernels
from mirada.training.cluster import Cluster, local, whole
from mirada.training.looked_up import LookedUp

MOMENTUM = 0.9
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 4  # Jordan et al. 2024
NUMBERS_AT_ONCE = 2**24  # matrices of one shape are orthogonalised together, up to this size
LARGEST_GRADIENT, EPSILON = 1.0, 1e-8


class Rule(NamedTuple):
    rate: float
    decay: float = 0.0
    muon: bool = False
    betas: tuple[float, float] = (0.9, 0.999)


def orthogonalised(x: Tensor) -> Tensor:
    """Matrices [matrix, row, column] with the same singular vectors, and singular values near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalised(x.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False) else x
    for iteration in range(ITERATIONS):
        gram = x @ x.mT
        if iteration == 0:  # this bounds the largest singular value more tightly, which saves iterations
            bound = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
            x, gram = x * bound.rsqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimiser:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        rules: dict[str, Rule],
        cluster: Cluster,
        tables: dict[Tensor, LookedUp],
    ) -> None:
        self._parameters, self._cluster, self._tables = parameters, cluster, tables
        # Made in the backward pass, LoRA's small gradients would cut up the memory that the next part needs.
        self._keeps_gradients = cluster.placement.precision in QUANTISED
        self._means = {name: torch.zeros_like(each.detach()) for name, each in parameters.items()}
        self._squares = {name: torch.zeros_like(each) for name, each in self._means.items() if not rules[name].muon}
        self._groups: dict[tuple[Rule, torch.Size | None], list[str]] = defaultdict(list)
        for name, each in parameters.items():
            self._groups[rules[name], each.shape if rules[name].muon else None].append(name)

    def state(self) -> dict[str, Tensor]:
        """All that a step changes, weights included."""
        parts: dict[str, Any] = {"weight": self._parameters, "mean": self._means, "square": self._squares}
        return {f"{part}/{name}": each for part, tensors in parts.items() for name, each in tensors.items()}

    def clear_gradients(self) -> None:
        for each in self._parameters.values():
            if each in self._tables:
                self._tables[each].clear()
            elif self._keeps_gradients:
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad.zero_()
            else:
                each.grad = None

    def gradient_norm(self) -> float:
        tables = self._tables
        gradients = [tables[each].rows() if each in tables else local(each.grad) for each in self._parameters.values()]
        own = float(torch.stack([each.flatten().dot(each.flatten()) for each in gradients]).sum())
        return (sum(self._cluster.gather([own])[0]) if self._cluster.sharded else own) ** 0.5

    @torch.no_grad()
    def update(self, step: int, share: float, norm: float) -> None:
        """`step` counts from 0, `share` is that of each rule's rate to use, and `norm` is the gradient's."""
        clip = LARGEST_GRADIENT / max(norm, LARGEST_GRADIENT)
        for (rule, shape), names in self._groups.items():
            if shape is None and suits_kernels(self._parameters[names[0]]):
                numbers = {"rate": share * rule.rate, "decay": rule.decay, "eps": EPSILON, "clip": clip}
                for weight, gradient, mean, square in map(self._tensors, names):
                    kernel.adamw(weight, gradient, mean, square, step=step, betas=rule.betas, **numbers)
                continue
            for name in names if clip < 1 else ():
                local(self._parameters[name].grad).mul_(clip)
            if shape is None:
                self._adamw(names, rule, share * rule.rate, step)
                continue
            together = max(1, NUMBERS_AT_ONCE // shape.numel())
            for start in range(0, len(names), together):
                self._muon(names[start : start + together], rule, share * rule.rate)

    def _muon(self, names: list[str], rule: Rule, rate: float) -> None:
        """Momentum, made orthogonal, so that rare directions learn as fast as common ones."""
        directions = []
        for name in names:
            gradient, mean = self._parameters[name].grad, self._means[name]
            assert gradient is not None
            directions.append(whole(gradient.lerp(mean.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)))
        rows, columns = directions[0].shape
        for name, change in zip(names, orthogonalised(torch.stack(directions)), strict=True):
            weight = local(self._parameters[name]).mul_(1 - rate * rule.decay)
            weight.add_(change[self._cluster.rows(rows)], alpha=-rate * max(1, rows / columns) ** 0.5)

    def _tensors(self, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        parameter = self._parameters[name]
        return local(parameter), local(parameter.grad), local(self._means[name]), local(self._squares[name])

    def _adamw(self, names: list[str], rule: Rule, rate: float, step: int) -> None:
        weights, gradients, means, squares = map(list, zip(*map(self._tensors, names), strict=True))
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            list(torch.full((len(names),), float(step), device=self._cluster.device)),
            fused=True,
            amsgrad=False,
            beta1=rule.betas[0],
            beta2=rule.betas[1],
            lr=rate,
            weight_decay=rule.decay,
            eps=EPSILON,
            maximize=False,
        )
