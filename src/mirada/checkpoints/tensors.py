"""The files that hold a checkpoint's tensors: safetensors or PyTorch's pickles, whole or in shards."""

import json
import pickle
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mirada.checkpoints.weight_files import WEIGHT_NAMES
from mirada.errors import CheckpointError, MiradaError, first_line
from mirada.machine import require_memory

DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
MAPPED_BYTES = 32 * 2**20  # pages of a mapped file stay resident until it is closed, so it is reopened this often
SHARD_BYTES = 2 * 10**9


class TensorFiles:
    """Knows every tensor's shape and type without reading it, and reads them one at a time."""

    def __init__(self, files: list[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype | str] = {}  # a string for the types that can't be weights
        self._files: dict[str, Path] = {}
        self._pickled: dict[Path, dict[str, Tensor]] = {}
        self._mapped = 0
        self._stamps = {}
        for file in files:
            with _reading(file):
                self._stamps[file] = _stamp(file)
                for name, shape, dtype in self._describe(file):
                    self.shapes[name], self.dtypes[name], self._files[name] = shape, dtype, file

    def read(self, name: str) -> Tensor:
        """The tensor may be a view of the file, so copy what is to be kept."""
        file = self._files[name]
        with _reading(file):
            if _stamp(file) != self._stamps[file]:
                raise CheckpointError(f"{file} has changed since the model was loaded; load it again")
            if file.suffix == ".safetensors":
                with safe_open(file, "pt") as opened:
                    return opened.get_tensor(name)
            if self._mapped > MAPPED_BYTES and zipfile.is_zipfile(file):
                self._pickled, self._mapped = {}, 0
            tensors = self._unpickle(file)
            tensor = (tensors if name in tensors else self._unpickle(file, again=True)).pop(name)
            self._mapped += tensor.nbytes
            return tensor.detach().resolve_neg()

    def _describe(self, file: Path) -> Iterator[tuple[str, tuple[int, ...], torch.dtype | str]]:
        if file.suffix == ".safetensors":
            with safe_open(file, "np") as opened:
                for name in opened.keys():  # noqa: SIM118 (not a dict)
                    part = opened.get_slice(name)
                    yield name, tuple(part.get_shape()), DTYPES.get(part.get_dtype(), part.get_dtype())
        else:
            for name, tensor in self._unpickle(file).items():
                kind = tensor.dtype if tensor.dtype in DTYPES.values() else str(tensor.dtype)
                dense = tensor.is_cpu and tensor.layout == torch.strided  # only then can the kernels read its memory
                yield str(name), tuple(tensor.shape), kind if dense else "a sparse tensor, or one without values"

    def _unpickle(self, file: Path, again: bool = False) -> dict[str, Tensor]:
        if again or file not in self._pickled:
            self._pickled.clear()
            if not (mappable := zipfile.is_zipfile(file)):  # the format before PyTorch 1.6 is read whole
                require_memory(file.stat().st_size, file.name, "choose a smaller model")
            stored = torch.load(file, map_location="cpu", weights_only=True, mmap=mappable)
            self._pickled[file] = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
        return self._pickled[file]


def _stamp(file: Path) -> tuple[int, int]:
    return file.stat().st_size, file.stat().st_mtime_ns


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    if not file.is_file():
        raise CheckpointError(f"{file} is missing")
    try:
        yield
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{file} is damaged or holds more than weights, and Mirada runs no code from it"
        ) from None
    except MiradaError:
        raise
    except Exception as error:  # a cut or corrupt pickle can raise anything
        raise CheckpointError(f"{file} is damaged; get it again ({first_line(error)})") from None


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """In shards if they are large, so that only one shard is in memory at a time."""
    shards: list[list[str]] = []
    total = 0
    for shard in _shards(tensors):
        write_safetensors(folder / str(len(shards)), shard)
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / (name if len(shards) > 1 else WEIGHT_NAMES[0]))
    if len(shards) > 1:
        places = {tensor: name for name, shard_names in zip(names, shards, strict=True) for tensor in shard_names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / WEIGHT_NAMES[1]).write_text(json.dumps(index, indent=2))


def write_safetensors(file: Path, tensors: dict[str, Tensor]) -> None:
    """With the permissions that any new file gets here. The library renames a private temporary file into place."""
    file.touch()  # asking for the umask would mean changing it, under other threads
    mode = file.stat().st_mode
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    if file.stat().st_mode != mode:  # a file system without permissions may refuse the call
        file.chmod(mode)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and tensor.nbytes + sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor
    yield shard
