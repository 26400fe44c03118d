"""Which of a folder's files hold its weights. Finding them needs no PyTorch."""

from pathlib import Path

from mirada.errors import CheckpointError
from mirada.storage import parse_settings

WEIGHT_NAMES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
OTHER_FORMATS = {
    ".gguf": "GGUF",
    ".onnx": "ONNX",
    ".h5": "TensorFlow",
    ".msgpack": "Flax",
    "adapter_model.safetensors": "an adapter's",
}


def weight_files(folder: Path) -> list[Path]:
    found = next((folder / name for name in WEIGHT_NAMES if (folder / name).is_file()), None)
    if found is None or found.suffix != ".json":
        return [found] if found else []
    places = parse_settings(found.read_bytes(), found.name).get("weight_map")
    if not isinstance(places, dict) or not all(map(_is_file_name, places.values())):
        raise CheckpointError(f"{found.name} is damaged: its weight_map must name files in the same folder")
    return [folder / name for name in sorted(set(places.values()))]


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name and name.isprintable() and len(name.encode()) < 256


def missing_weights(name: str, files: list[str], advice: str = "") -> CheckpointError:
    for ending, kind in OTHER_FORMATS.items():
        if any(file.lower().endswith(ending) for file in files) and not set(files) & set(WEIGHT_NAMES):
            return CheckpointError(
                f"{name} is in {kind} format; Mirada reads the original model, as safetensors or .bin"
            )
    needed = "a model needs config.json, and model.safetensors or pytorch_model.bin"
    return CheckpointError(f"{name} is a file. {advice}" if advice else f"{name} is not a whole model: {needed}")
