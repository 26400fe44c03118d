"""Who competes on which rows, and the settings worth trying for each. The first is used until `--tune` has chosen."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from llvmlite.binding import get_host_cpu_features

from benchmarks.places import CACHE, PEERS
from benchmarks.rows import Row

Settings = dict[str, Any]
TUNED = CACHE / "tuned.json"
FEATURES = {name for name, present in get_host_cpu_features().items() if present}
HAS_BFLOAT16 = any(name.endswith("bf16") for name in FEATURES)
SATURATES = "avx2" in FEATURES and not FEATURES & {"avx512vnni", "avxvnni"}  # ONNX Runtime's full 8 bits overflow there


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    candidates: Callable[[Row, bool, int], list[Settings]]  # for a row, whether in float32, and the threads
    marker: str | None = None  # a peer is installed if its environment has a file like this

    @property
    def is_peer(self) -> bool:
        return self.marker is not None

    @property
    def installed(self) -> bool:
        return self.marker is None or any(PEERS.glob(self.marker))

    def settings(self, row: Row, precision: str, threads: int) -> Settings | None:
        """None if it doesn't enter this row."""
        candidates = self.candidates(row, precision == "float32", threads)
        tuned = _tuned().get(f"{self.name} {row.name} {precision} {threads}")
        return tuned if tuned in candidates else next(iter(candidates), None)

    def remember(self, row: Row, precision: str, threads: int, settings: Settings) -> None:
        TUNED.write_text(json.dumps(_tuned() | {f"{self.name} {row.name} {precision} {threads}": settings}, indent=1))


def _tuned() -> dict[str, Settings]:
    return json.loads(TUNED.read_text()) if TUNED.exists() else {}


def _grid(**choices: list[Any]) -> list[Settings]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _batched(modes: list[Settings], row: Row, threads: int) -> list[Settings]:
    """Each mode with one single-threaded stream for each core, and with all cores on one batch."""
    if row.count == 1 or row.one_at_a_time:
        return modes
    if row.task == "generate":
        splits = _grid(streams=sorted({1, threads}))
    else:
        splits = [{"streams": threads, "batch_tokens": 512}, {"streams": threads, "batch_tokens": 256}]
        splits.append({"streams": 1, "batch_tokens": 1024})
    return [mode | split for mode in modes for split in splits]


def _mirada(row: Row, float32: bool, threads: int) -> list[Settings]:
    return [{"precision": "float32" if float32 else "int8"}]


def _mirada_exact(row: Row, float32: bool, threads: int) -> list[Settings]:
    return [] if row.task in ("embed", "classify") else [_mirada(row, float32, threads)[0] | {"speculate": False}]


def _transformers(row: Row, float32: bool, threads: int) -> list[Settings]:
    dtype = ["float32"] if float32 else ["bfloat16"] * HAS_BFLOAT16
    batched = row.task in ("embed", "translate") and not row.one_at_a_time
    return _grid(dtype=dtype, batch_tokens=[1024, 512]) if batched else _grid(dtype=dtype)


def _ctranslate2(row: Row, float32: bool, threads: int) -> list[Settings]:
    if row.task == "classify":
        return []
    modes = _grid(compute=["float32" if float32 else "int8"], gemm=["mkl-packed", "onednn", "mkl"])
    return _batched(modes, row, threads)


def _llama_cpp(row: Row, float32: bool, threads: int) -> list[Settings]:
    if row.task != "generate" or row.beams > 1:  # it has no beam search
        return []
    flash = [True, False] if row.prompt_only else [False, True]
    if float32:
        return _grid(weights=["f32"], cache=["f32"], flash=flash)
    return _grid(weights=["q8_0", "bf16", "f16"], cache=["f16"], flash=flash)


def _onnxruntime(row: Row, float32: bool, threads: int) -> list[Settings]:
    if row.task not in ("embed", "classify"):
        return []
    return _batched(_grid(weights=["float32" if float32 else "int7" if SATURATES else "int8"]), row, threads)


def _openvino(row: Row, float32: bool, threads: int) -> list[Settings]:
    if row.task in ("translate", "summarize"):
        return []
    if float32:
        modes = [("stored", "f32")]
    elif row.task == "generate":
        modes = [("int8", "bf16"), ("int8", "f32"), ("stored", "bf16")]
    else:
        modes = [("int8-static", "bf16"), ("int8-static", "f32"), ("stored", "bf16")]
    settings = [{"weights": weights, "compute": compute} for weights, compute in modes]
    settings = [each for each in settings if HAS_BFLOAT16 or each["compute"] != "bf16"]
    if row.task == "generate":
        return [each | {"attention": attention} for each in settings for attention in ("PA", "SDPA")]
    return _batched(settings, row, threads)


_PACKAGES = "lib/*/site-packages"
_CONTENDERS = [
    Contender("mirada", "mirada", _mirada),
    Contender("mirada-exact", "mirada", _mirada_exact),
    Contender("transformers", "transformers", _transformers, f"{_PACKAGES}/transformers"),
    Contender("ctranslate2", "ctranslate2", _ctranslate2, f"{_PACKAGES}/ctranslate2"),
    Contender("llama.cpp", "llama_cpp", _llama_cpp, "llama/built"),
    Contender("onnxruntime", "onnxruntime", _onnxruntime, f"{_PACKAGES}/onnxruntime"),
    Contender("openvino", "openvino", _openvino, f"{_PACKAGES}/openvino_genai"),
]
CONTENDERS = {contender.name: contender for contender in _CONTENDERS}
