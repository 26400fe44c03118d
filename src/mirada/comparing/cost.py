"""What each way of mixing tokens costs in time and memory, as a sequence gets longer or a model wider."""

import math
import platform
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral
from statistics import linear_regression
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mirada import nn
from mirada.backends.pytorch import torch_threads
from mirada.comparing.measuring import peak_bytes, seconds
from mirada.comparing.result import Chart, Comparison
from mirada.engine.placement import Placement
from mirada.errors import InputError
from mirada.kernels.target import TARGET
from mirada.machine import free_memory, reusing_memory, size
from mirada.tables.rows import tell

LENGTHS = (256, 512, 1024, 2048, 4096, 8192, 16_384)
WIDTHS = (128, 256, 512, 1024, 2048)
WIDTH, LENGTH = 512, 1024  # the one that is held while the other varies
HEAD_SIZE, WINDOW = 64, 256
MOST_POINTS, MOST_TOKENS, MOST_WIDTH = 32, 2**22, 2**14
MOST_SECONDS, MOST_BYTES = 15.0, 2 * 10**9  # for one call, as foreseen
FITTED_POINTS = 3  # the largest, where fixed costs matter least


def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return nn.attention(q, k, v, causal=True, return_weights=True)[0]


ATTENTION: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "plain": plain,
    "tiled": partial(nn.attention, causal=True),
    "sparse": partial(nn.attention, causal=True, window=WINDOW),
    "linear": partial(nn.linear_attention, causal=True),
}
KINDS = (*ATTENTION, "LSTM")
TITLES = {"length": "against length", "width": "against width", "training": "of a training step"}


class Job(NamedTuple):
    kind: str
    tokens: int
    width: int
    trains: bool

    def prepare(self) -> Callable[[], object]:
        generator = torch.Generator().manual_seed(0)
        normal = partial(torch.randn, generator=generator, dtype=torch.float32, requires_grad=self.trains)
        if self.kind == "LSTM":
            with torch.random.fork_rng(devices=()):
                lstm = torch.nn.LSTM(self.width, self.width, dtype=torch.float32).requires_grad_(self.trains)
            x = normal(self.tokens, 1, self.width)
            forward, inputs = lambda: lstm(x)[0], [x, *lstm.parameters()]
        else:
            inputs = [normal(1, self.width // HEAD_SIZE, self.tokens, HEAD_SIZE) for _ in "qkv"]
            forward = partial(ATTENTION[self.kind], *inputs)

        def work() -> object:
            with torch.set_grad_enabled(self.trains):
                return torch.autograd.grad(forward().sum(), inputs) if self.trains else forward()

        return work

    @property
    def most_bytes(self) -> int:
        """An upper estimate, so that nothing is tried that the machine can't hold."""
        floats: float = self.tokens * self.width * (32 if self.trains else 12 if self.kind == "LSTM" else 5)
        if self.kind == "plain":
            floats += self.width // HEAD_SIZE * self.tokens**2 * (3.25 if self.trains else 2.25)
        if self.kind == "LSTM":
            floats += 8 * self.width**2 * (6 if self.trains else 3)
        return int(4 * floats)

    @property
    def arithmetic(self) -> int:
        """Up to a factor of each kind's own, so that a call's time can be foreseen from a smaller one's."""
        per_token = {"plain": self.tokens, "tiled": self.tokens, "LSTM": self.width}.get(self.kind, 1)
        return self.tokens * self.width * per_token


def cost(
    *, lengths: Iterable[int] | None = None, widths: Iterable[int] | None = None, threads: int | None = None
) -> Comparison:
    """Measures plain, tiled, sparse and linear attention, and an LSTM, on this machine's processor."""
    lengths = _checked("lengths", LENGTHS if lengths is None else lengths, 1, MOST_TOKENS)
    widths = _checked("widths", WIDTHS if widths is None else widths, HEAD_SIZE, MOST_WIDTH)
    threads, room = Placement.choose(device="cpu", threads=threads).threads, min(MOST_BYTES, free_memory() // 2)
    length = min(LENGTH, lengths[-1])
    sizes = {"length": [(n, WIDTH) for n in lengths], "width": [(length, d) for d in widths]}
    rows, charts = [], []
    with torch_threads(threads), torch.device("cpu"):
        for sweep, title in TITLES.items():
            x = "width" if sweep == "width" else "tokens"
            for kind in KINDS:
                tell(f"Measuring {kind}: the cost {title}")
                jobs = [Job(kind, *each, sweep == "training") for each in sizes.get(sweep, sizes["length"])]
                line = [{"sweep": sweep, **row} for row in _measure(jobs, room)]
                fits = {
                    "time exponent": _exponent(line, x, "milliseconds"),
                    "memory exponent": _exponent(line, x, "MB"),
                }
                rows += [row | fits for row in line]
            for what, y in (("Time", "milliseconds"), ("Memory", "MB")):
                beside = (f"{what.lower()} exponent",)
                charts.append(Chart(f"{what} {title}", "kind", x, y, {"sweep": sweep}, beside, log=True))
    notes = [
        f"One causal sequence in float32: {WIDTH} wide as the length varies, and {length:,} tokens as the width does.",
        f"Heads are {HEAD_SIZE} wide. Plain attention holds the n × n weights, and sparse has a window of {WINDOW}.",
        "Attention is timed without its four projections, which are half of an LSTM's arithmetic.",
        "A training step is the forward and the backward pass. Memory is the peak allocated beyond inputs and weights.",
        f"An exponent is the slope of the last {FITTED_POINTS} points on logarithmic axes: 1 is linear, 2 quadratic.",
        f"A dash was not run, since it might have taken over {size(room)} or {MOST_SECONDS:.0f} s.",
        f"{platform.machine()} with {TARGET.name}; threads: {threads}; PyTorch {torch.__version__}.",
    ]
    return Comparison("cost", rows, charts, notes)


def _measure(jobs: list[Job], room: int) -> list[dict[str, Any]]:
    """Of one kind, from small to large."""
    probe = jobs[0]._replace(tokens=LENGTHS[0], width=min(jobs[0].width, WIDTH))
    work = probe.prepare()
    work()  # kernels compile, and threads start
    pace, rows = seconds(work) / probe.arithmetic, []
    for job in jobs:
        row = {"kind": job.kind, "tokens": job.tokens, "width": job.width, "milliseconds": None, "MB": None}
        if job.most_bytes <= room and pace * job.arithmetic <= MOST_SECONDS:
            work = job.prepare()
            with reusing_memory():  # as training does; or only the large sizes would pay for new pages in each call
                peak, taken = peak_bytes(work), seconds(work)  # in this order, so that one warms up for the other
            row |= {"milliseconds": round(1000 * taken, 3), "MB": round(peak / 1e6, 3)}
            pace = taken / job.arithmetic if job.arithmetic > probe.arithmetic else pace
        rows.append(row)
    return rows


def _exponent(line: list[dict[str, Any]], x: str, y: str) -> float | None:
    points = [(math.log(row[x]), math.log(row[y])) for row in line if row[y]][-FITTED_POINTS:]
    return round(linear_regression(*zip(*points, strict=True)).slope, 2) if len(points) > 1 else None


def _checked(name: str, values: Any, step: int, most: int) -> list[int]:
    listed = list(values) if isinstance(values, Iterable) else [values]
    fit = all(isinstance(value, Integral) and 0 < int(value) <= most and int(value) % step == 0 for value in listed)
    if not fit or not 0 < len(listed) <= MOST_POINTS:
        each = f"multiples of {step}" if step > 1 else "whole numbers"
        raise InputError(f"{name} must be 1 to {MOST_POINTS} {each}, from {step} to {most:,}, not {repr(values)[:60]}")
    return sorted(set(map(int, listed)))
