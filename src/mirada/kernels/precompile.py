"""Compiles a precision's kernels on its first run, so that no later one stops halfway through a text to do so."""

from contextlib import suppress
from functools import cache

import numpy as np

from mirada.kernels import attention, linear_attention, rowwise, select
from mirada.kernels.formats import FORMATS
from mirada.kernels.formats.floats import STORAGE
from mirada.kernels.jit import cache_folder
from mirada.kernels.thread_pool import thread_pool


@cache
def precompile(precision: str) -> None:
    done = cache_folder() / f"{precision}.complete"
    with suppress(OSError):  # with no cache to fill, kernels are compiled as they are needed
        if done.exists():
            return
        done.parent.mkdir(parents=True, exist_ok=True)
        (done.parent / "lock").touch()
        kernels = [attention.ATTEND, linear_attention.ATTEND, select.SUM, *rowwise.KERNELS]
        kernels += map(rowwise.embed_kernel, STORAGE.values())
        used = dict.fromkeys(["float32", "int8", precision])  # a draft may be in int8
        kernels += [kernel for each in used for kernel in FORMATS[each].kernels()]
        assert all(kernel.code for kernel in kernels) and thread_pool(1)
        scores = np.zeros(1, np.float32)
        select.noise(select.best(scores, 1), 0, 0, 0)
        select.nucleus_floor(select.weights(scores, 1), select.log_sum_exp(scores))
        done.touch()
