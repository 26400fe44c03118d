"""Finding a checkpoint's folder: on disk, in the Hugging Face cache, or on the Hub."""

import os
import sys
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from mirada.checkpoints.weight_files import WEIGHT_NAMES, missing_weights, weight_files
from mirada.errors import CheckpointError, MiradaError, first_line
from mirada.machine import require_memory
from mirada.storage import as_path

TOKENIZER_FILES = ["tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "*.model", "*.spm"]
SIDE_FILES = [
    *TOKENIZER_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "target_vocab.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
]


def locate(name: str | os.PathLike[str], revision: str | None, check: Callable[[Path], object]) -> Path:
    """`check` sees the folder once config.json is there, so that it can refuse before the weights are downloaded."""
    return _folder(name, revision, lambda: _cached(str(name), revision) or _download(str(name), revision, check))


def tokenizer_files(name: str | os.PathLike[str]) -> dict[str, bytes]:
    """A checkpoint's small files, without downloading its weights."""
    folder = _folder(name, None, lambda: _cached(str(name), None, weights=False) or _download_side_files(str(name)))
    return {file.name: file.read_bytes() for pattern in ["config.json", *SIDE_FILES] for file in folder.glob(pattern)}


def _folder(name: str | os.PathLike[str], revision: str | None, from_hub: Callable[[], Path]) -> Path:
    path = as_path(name)
    if path.is_dir():
        return path
    if path.is_file():
        raise missing_weights(str(name), [path.name], "Give the folder that holds config.json and the weights.")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name:
        raise CheckpointError(f"There is no folder {name}")
    try:
        return from_hub()
    except MiradaError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors too, and that library varies by version
        raise CheckpointError(_explain(error, name, revision)) from None


def _cached(name: str, revision: str | None, weights: bool = True) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # Another library may have fetched the weights without the tokenizer, or only some of the shards.
    files = weight_files(folder)
    reads_input = any(any(folder.glob(pattern)) for pattern in [*TOKENIZER_FILES, "preprocessor_config.json"])
    return folder if reads_input and (not weights or (files and all(file.is_file() for file in files))) else None


def _listing(name: str, revision: str | None) -> dict[str, int]:
    """The size of each file."""
    from huggingface_hub import list_repo_tree, model_info

    model_info(name, revision=revision, timeout=15)  # fails at once without a network, where the rest keep retrying
    return {entry.path: getattr(entry, "size", 0) for entry in list_repo_tree(name, revision=revision, recursive=True)}


def _is_side_file(file: str) -> bool:
    return any(fnmatch(file, pattern) and file.count("/") == pattern.count("/") for pattern in SIDE_FILES)


def _download_side_files(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    listed = _listing(name, None)
    files = [file for file in listed if _is_side_file(file) and "/" not in file]
    if not files:
        raise CheckpointError(f"{name} has no tokenizer files")
    files += ["config.json"] * ("config.json" in listed)  # last, since it marks the folder as complete
    return Path([hf_hub_download(name, file) for file in files][-1]).parent


def _download(name: str, revision: str | None, check: Callable[[Path], object]) -> Path:
    from huggingface_hub import hf_hub_download

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=revision))

    sizes = _listing(name, revision)
    listed = next((file for file in WEIGHT_NAMES if file in sizes), None)
    if listed is None or "config.json" not in sizes:
        raise missing_weights(name, list(sizes))
    folder = fetch("config.json").parent
    check(folder)
    print(f"Downloading {name}.", file=sys.stderr)
    for file in filter(_is_side_file, sizes):  # before the weights, so that a folder with all its weights is complete
        fetch(file)
    files = [file.name for file in weight_files(fetch(listed).parent)] if listed.endswith(".json") else [listed]
    least = sum(sizes.get(file) or 0 for file in files) // 4  # 32-bit weights, loaded in 8 bits
    require_memory(least, f"Even in int8, {name}", "choose a smaller model")
    for file in files:
        fetch(file)
    return folder


def _explain(error: Exception, name: str, revision: str | None) -> str:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on huggingface.co, and sign in with `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}"
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return f"{name!r} is neither a folder nor a model that you can reach on the Hugging Face Hub"
    if isinstance(error, OSError) and error.filename:
        return f"Can't store {name} in {error.filename}: {first_line(error)}"
    return f"{name} is not on this machine, and downloading it failed; check the network ({first_line(error)})"
