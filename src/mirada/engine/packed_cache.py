"""Keeps what the CPU backend has made of a checkpoint, so that the next start only maps a file.

A matrix is stored field by field, so a new format needs nothing here.
"""

import dataclasses
import json
import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import tokenizers
import torch
from torch import Tensor
from xxhash import xxh3_128

from mirada.backends.cpu import CpuBackend
from mirada.checkpoints import Checkpoint
from mirada.disk_cache import entry, folder
from mirada.disk_cache.digests import content_digest
from mirada.engine.placement import QUANTISED
from mirada.engine.progress import say
from mirada.engine.weights import Weights
from mirada.errors import first_line
from mirada.kernels.formats import Matrix
from mirada.kernels.target import CPU, FEATURES, TRIPLE
from mirada.machine import size

# Smaller models pack in a moment. Floats are only rearranged, which is quick, and take the most room.
FEWEST_QUANTISED_WEIGHTS, FEWEST_FLOAT_WEIGHTS = 2**24, 2**28
LARGEST_FLOAT_SHARE = 0.25  # of the limit, so that one model in floats doesn't evict several that were slow to make
# All the code that has a say in the packed values: it reads the checkpoint, runs the sample through it, and rounds.
PACKING_CODE = ("backends", "checkpoints", "compiler", "efficient_attention", "engine", "inputs", "kernels", "nn")
PACKING_FILES = ("tasks/loaded.py", "tasks/sample.py", "tasks/sample.txt")


def _code_digest() -> str:
    package, digest = Path(__file__).parents[1], xxh3_128()
    sources = [file for name in PACKING_CODE for file in sorted((package / name).rglob("*.py"))]
    for file in [*sources, *map(package.joinpath, PACKING_FILES)]:
        digest.update(file.read_bytes())
    return digest.hexdigest()


CODE_DIGEST = _code_digest()  # now, since an upgrade may replace the files under a running process


def fill(weights: Weights, checkpoint: Checkpoint, pack: Callable[[], None]) -> None:
    """From the cache if it has them. Otherwise `pack` fills `weights` from the checkpoint, and the result is kept."""
    path = _path(weights, checkpoint) if _is_worth_keeping(weights, checkpoint) else None
    if path is None:
        return pack()
    if _restore(weights, path):
        return
    with folder.turn_to_write(path, lambda: say(f"Waiting for another process that is packing {checkpoint.name}.")):
        if _restore(weights, path):
            return
        say(f"Packing {checkpoint.name} once, so that later starts are quick (MIRADA_CACHE_GB=0 keeps no copy).")
        pack()
        if _path(weights, checkpoint) == path:  # or a file has changed while it was being read
            _store(weights, checkpoint, path)


def _is_worth_keeping(weights: Weights, checkpoint: Checkpoint) -> bool:
    if not isinstance(weights.backend, CpuBackend) or folder.chosen_limit() == 0:
        return False
    count = sum(parameter.numel() for parameter in weights.network.parameters())
    if weights.placement.precision in QUANTISED or checkpoint.is_quantised:
        return count >= FEWEST_QUANTISED_WEIGHTS
    with suppress(OSError):
        return count >= FEWEST_FLOAT_WEIGHTS and checkpoint.stored_bytes <= LARGEST_FLOAT_SHARE * folder.limit()
    return False


def _path(weights: Weights, checkpoint: Checkpoint) -> Path | None:
    """Named by all that its bytes depend on. The number of threads is not among that, and neither is any path."""
    try:
        contents = [content_digest(file).hex() for file in checkpoint.read_from]
    except OSError:  # reading the checkpoint will say what is wrong
        return None
    small_files = {name: xxh3_128(data).hexdigest() for name, data in sorted(checkpoint.files.items())}
    libraries = [library.__version__ for library in (torch, np, numba, tokenizers)]
    machine = [TRIPLE, CPU, FEATURES, torch.backends.cpu.get_cpu_capability()]
    model = [contents, small_files, checkpoint.config.values, _form(weights, checkpoint)]
    key = json.dumps([entry.VERSION, CODE_DIGEST, libraries, machine, model], default=str)
    return folder.packed_folder() / (xxh3_128(key.encode()).hexdigest() + folder.ENTRY)


def _form(weights: Weights, checkpoint: Checkpoint) -> str:
    """A quantised file may hold some matrices in floats, and those follow the precision."""
    precision = weights.placement.precision
    return "GGUF" if checkpoint.is_quantised and precision not in QUANTISED else precision


def _restore(weights: Weights, path: Path) -> bool:
    if found := entry.read(path, weights.placement.threads):
        _adopt(weights, *found)
    return bool(found)


def _store(weights: Weights, checkpoint: Checkpoint, path: Path) -> None:
    """The weights then move into the file too, so that this process shares them with the next."""
    layout = entry.Layout()
    packed = [_described(parts, layout) for parts in weights.packed()]
    manifest = {"model": entry.label(checkpoint.name), "precision": _form(weights, checkpoint), "parameters": packed}
    try:
        path.unlink(missing_ok=True)  # it was damaged
        if not folder.make_room(layout.size):
            return say(f"The cache has no room for {size(layout.size)}, so every start packs; see `mirada cache`.")
        if arrays := entry.write(path, layout, manifest):
            _adopt(weights, arrays, manifest)
        folder.make_room(0)  # others may have been writing too
    except OSError as error:
        reason = first_line(error)
        say(f"Can't write to {path.parent} ({reason}), so every start packs; set MIRADA_CACHE to another folder.")


def _adopt(weights: Weights, arrays: mmap.mmap, manifest: dict[str, Any]) -> None:
    memory, formats = np.frombuffer(arrays, np.uint8), _subclasses(Matrix)
    weights.adopt([_rebuilt(parts, memory, formats) for parts in manifest["parameters"]])


def _described(value: Any, layout: entry.Layout) -> Any:
    """In JSON's types, with its arrays added to `layout`. Whatever is not a plain value becomes [kind, ...]."""
    if isinstance(value, Matrix):
        fields = [_described(getattr(value, field.name), layout) for field in dataclasses.fields(value)]
        return [type(value).__name__, *fields]
    if isinstance(value, Tensor):
        data = value.detach().flatten().view(torch.uint8).numpy()
        return ["tensor", str(value.dtype).removeprefix("torch."), value.shape, layout.add(data.data)]
    if isinstance(value, np.ndarray):
        return ["array", value.dtype.name, value.shape, layout.add(value.ravel().view(np.uint8).data)]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, tuple):
        return ["tuple", *(_described(each, layout) for each in value)]
    return np.asarray(value).item()


def _rebuilt(described: Any, memory: np.ndarray, formats: dict[str, type]) -> Any:
    match described:
        case ["array", dtype, shape, start]:
            return np.ndarray(shape, dtype, memory, start)
        case ["tensor", name, shape, start]:
            dtype, count = getattr(torch, name), math.prod(shape)
            flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=start) if count else torch.empty(0)
            return flat.to(dtype).view(shape)
        case ["dtype", name]:
            return getattr(torch, name)
        case ["tuple", *items]:
            return tuple(_rebuilt(each, memory, formats) for each in items)
        case [kind, *fields]:
            return formats[kind](*(_rebuilt(each, memory, formats) for each in fields))
    return described


def _subclasses(base: type) -> dict[str, type]:
    found = {base.__name__: base}
    for below in map(_subclasses, base.__subclasses__()):
        found |= below
    return found
