"""A step of AdamW (Loshchilov and Hutter 2019), with the gradient clipped on the way, in one pass over memory."""

from torch import Tensor

from mirada.kernels.kernel import Kernel
from mirada.kernels.memory import fields, floats, record_at
from mirada.kernels.target import LANES
from mirada.kernels.training.launch import launch, require_floats
from mirada.kernels.vectors import absolute, largest, load, maximum, multiply_add, splat, square_root, store

RUN, RUNS_IN_A_TASK = 256, 128  # a run of weights that can't change is not written
STEPPING = fields("weight gradient mean square count", floats="clip beta1 beta2 rate root_correction shrink eps")


def adamw(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    *,
    step: int,
    rate: float,
    decay: float,
    betas: tuple[float, float],
    eps: float,
    clip: float,
) -> None:
    """`step` counts from 0, and the gradient counts `clip` times."""
    tensors = {"weight": weight, "gradient": gradient.contiguous(), "mean": mean, "square": square}
    require_floats(*tensors.values(), fitting=weight.shape == gradient.shape == mean.shape == square.shape)
    (beta1, beta2), count = betas, weight.numel()
    numbers = {"rate": rate / (1 - beta1 ** (step + 1)), "root_correction": (1 - beta2 ** (step + 1)) ** -0.5}
    numbers |= {"clip": clip, "beta1": beta1, "beta2": beta2, "shrink": 1 - rate * decay, "eps": eps}
    launch(ADAMW, rows=-(-count // RUN), block=RUNS_IN_A_TASK, count=count, **tensors, **numbers)


def _step(address: int, first: int, last: int, _: int, scratch: int) -> None:
    op = record_at(address, STEPPING)
    weight, gradient, mean, square = floats(op.weight), floats(op.gradient), floats(op.mean), floats(op.square)
    clip, rate, shrink, eps = splat(op.clip), splat(op.rate), splat(op.shrink), splat(op.eps)
    new1, old2, new2, correction = splat(1 - op.beta1), splat(op.beta2), splat(1 - op.beta2), splat(op.root_correction)
    for start in range(first * RUN, last * RUN, RUN):
        end = min(op.count, start + RUN)
        if op.shrink == 1 and gradient[start] == 0:  # as in the rows of tokens that have not been seen yet
            peaks = splat(0.0)
            for i in range(start, end, LANES):
                peaks = maximum(peaks, absolute(load(gradient + i, end - i)) + load(square + i, end - i))
            if largest(peaks) == 0:
                continue
        for i in range(start, end, LANES):
            g, m = load(gradient + i, end - i) * clip, load(mean + i, end - i)
            m, v = multiply_add(g - m, new1, m), multiply_add(g * g, new2, load(square + i, end - i) * old2)
            change = rate * m / multiply_add(square_root(v), correction, eps)
            store(weight + i, load(weight + i, end - i) * shrink - change, end - i)
            store(mean + i, m, end - i)
            store(square + i, v, end - i)


ADAMW = Kernel(_step, STEPPING)
