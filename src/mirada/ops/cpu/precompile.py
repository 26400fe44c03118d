"""Compiles every kernel on a machine's first run, so that no later one stops halfway through a text to do so."""

from contextlib import suppress
from functools import cache

import numpy as np

from mirada.ops.cpu import attention, linear, linear_attention, packing, quantising, rowwise, select
from mirada.ops.cpu.compiler import cache_folder
from mirada.ops.cpu.team import team


@cache
def precompile() -> None:
    done = cache_folder() / "complete"
    with suppress(OSError):  # with no cache to fill, kernels are compiled as they are needed
        if done.exists():
            return
        done.parent.mkdir(parents=True, exist_ok=True)
        (done.parent / "lock").touch()
        kernels = [attention.ATTEND, packing.PACK, quantising.QUANTISE, select.SUM, linear.linear_kernel("int8")]
        kernels += [*rowwise.KERNELS, linear_attention.ATTEND]
        for make in (linear.linear_kernel, rowwise.embed_kernel, quantising.measure_kernel, quantising.weights_kernel):
            kernels += map(make, packing.STORAGE.values())
        assert all(kernel.code for kernel in kernels) and team(1)
        scores = np.zeros(1, np.float32)
        select.noise(select.best(scores, 1), 0, 0, 0)
        select.nucleus_floor(select.weights(scores, 1), select.log_sum_exp(scores))
        done.touch()
