"""Finding a checkpoint's folder: on disk, in the Hugging Face cache, or on the Hub."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from mirada.checkpoints.adapter_files import AdapterFolder, overlaid
from mirada.checkpoints.snapshot import SIDE_FILES, Snapshot, side_files
from mirada.checkpoints.weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHT_NAMES,
    missing_weights,
    settings_file,
    weight_files,
)
from mirada.errors import CheckpointError, MiradaError, first_line
from mirada.machine import require_memory
from mirada.storage import as_path

Check = Callable[[Path], object]
TRIES, LONGEST_WAIT = 5, 300  # seconds; the Hub counts requests over five minutes
OLLAMA_NAMES = "For a model of ollama's, give the file that `ollama show --modelfile NAME` names after FROM"
# Called with a repository, a revision and its weight files' sizes before they are downloaded. It may fetch them itself.
prefetch: ContextVar[Callable[[str, str | None, dict[str, int]], None]] = ContextVar(
    "prefetch", default=lambda *_: None
)


class UnreachableError(CheckpointError):
    """There is no network, or the Hub won't give this model."""


def locate(name: str | os.PathLike[str], revision: str | None, check: Check) -> Path:
    """`check` sees the folder once config.json is there, so that it can refuse before the weights are downloaded."""
    return _folder(name, revision, check)


def locate_base(adapter: AdapterFolder, check: Check | None) -> Path:
    """A file from the Hub may not choose among this machine's folders, so its base comes from the Hub too."""
    try:
        folder = _folder(adapter.base, adapter.base_revision, check, only_hub=not as_path(adapter.name).is_dir())
    except MiradaError as error:
        kind = UnreachableError if isinstance(error, UnreachableError) else CheckpointError
        raise kind(f"The adapter {adapter.name} needs its base_model_name_or_path. {error}") from None
    if AdapterFolder.find(adapter.base, folder):
        raise adapter.error(f"has the base {adapter.base}, which is itself an adapter; the base must be a whole model")
    return folder


def tokenizer_files(name: str | os.PathLike[str]) -> dict[str, bytes]:
    """A checkpoint's small files, without downloading its weights."""
    folder = _folder(name, None, None)
    if adapter := AdapterFolder.find(str(name), folder):
        return overlaid(_read(locate_base(adapter, None), "config.json"), _read(folder))
    return _read(folder, "config.json")


def _read(folder: Path, *others: str) -> dict[str, bytes]:
    patterns = (pattern for pattern in [*others, *SIDE_FILES] if "/" not in pattern)
    return {file.name: file.read_bytes() for pattern in patterns for file in folder.glob(pattern)}


def _folder(name: str | os.PathLike[str], revision: str | None, check: Check | None, only_hub: bool = False) -> Path:
    """With no `check`, only the tokenizer is wanted."""
    weights = check is not None
    if not only_hub and (path := as_path(name)).is_dir():
        return path
    if not only_hub and path.is_file():
        raise missing_weights(str(name), [path.name], "Give the folder that holds config.json and the weights.")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name:
        raise CheckpointError(f"{name} is no name on the Hub" if only_hub else f"There is no folder {name}")
    with explained(name, revision):
        cached = Snapshot.find(name, revision)
        lacking = cached.lacking(weights) if cached else []
    if cached and cached.listing and not lacking:
        return cached.folder
    try:
        with explained(name, revision):
            return _download(name, revision, cached, check)
    except UnreachableError as error:
        if not cached:
            raise
        if not lacking:
            return cached.folder
        cure = "Load it once where the Hub can be reached, which fetches only what is missing"
        if not cached.listing and cached.has_weights:
            cure += f", or if you know that the copy is whole, load the folder {cached.folder}"
        raise UnreachableError(f"{error}. The cached copy lacks {', '.join(lacking)}. {cure}") from None


def _download(name: str, revision: str | None, cached: Snapshot | None, check: Check | None) -> Path:
    from huggingface_hub import errors, hf_hub_download, list_repo_tree, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    def fetch(files: list[str]) -> None:
        for file in files:
            hf_hub_download(name, file, revision=folder.name)

    try:  # a cached commit is completed, not replaced by a newer one
        wait_for_hub(name, commit := cached.folder.name if cached else revision)
    except errors.RevisionNotFoundError:  # unless the Hub has forgotten it
        wait_for_hub(name, commit := revision)
    sizes = {each.path: getattr(each, "size", 0) for each in list_repo_tree(name, revision=commit, recursive=True)}
    small, settings = side_files(sizes, modules=bool(check)), settings_file(sizes)
    is_adapter = settings == ADAPTER_CONFIG
    listed = next((file for file in (ADAPTER_WEIGHTS if is_adapter else WEIGHT_NAMES) if file in sizes), "")
    if check and not (listed and settings in sizes):
        raise missing_weights(name, list(sizes))
    if not check and not small and not is_adapter:
        raise CheckpointError(f"{name} has no tokenizer files")
    with disable_progress_bars():  # this call also stores the listing
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=["config.json", settings]))
    if check and not AdapterFolder.find(name, folder):
        check(folder)
    fetch(small)
    if check and not Snapshot(folder).has_weights:
        print(f"Downloading {name}.", file=sys.stderr)
        fetch([listed] if listed.endswith(".json") else [])
        files = [file.name for file in weight_files(folder)] or [listed]
        least = sum(sizes.get(file) or 0 for file in files) // 8  # 32-bit weights, loaded in 4 bits
        require_memory(least, f"Even in int4, {name}", "choose a smaller model")
        prefetch.get()(name, folder.name, {file: sizes.get(file) or 0 for file in files})
        fetch(files)
    return folder


def wait_for_hub(name: str, revision: str | None) -> Any:
    """This request fails at once without a network, where the others keep retrying. They heed Retry-After unasked."""
    from huggingface_hub import errors, model_info

    for tries_left in reversed(range(TRIES)):
        try:
            return model_info(name, revision=revision, timeout=15)
        except errors.HfHubHTTPError as error:
            wait = _asked_wait(error.response)
            if wait is None or wait > LONGEST_WAIT or not tries_left:
                raise
            print(f"The Hub is busy, and asks for a wait of {wait:.0f} s.", file=sys.stderr)
            time.sleep(wait)


def _asked_wait(response: Any) -> float | None:
    """In seconds. Retry-After holds a number or a date, and the Hub also has a header of its own."""
    from huggingface_hub.utils import parse_ratelimit_headers

    if response.status_code not in (429, 503):
        return None
    asked = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        return float(asked) if asked.isdigit() else max(0.0, parsedate_to_datetime(asked).timestamp() - time.time())
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit else None


@contextmanager
def explained(name: str, revision: str | None = None) -> Iterator[None]:
    """Turns the errors of the Hub's client into ours."""
    try:
        yield
    except MiradaError:
        raise
    except Exception as error:  # the client also lets through those of its HTTP library and of the disk
        raise _explain(error, name, revision) from None


def _explain(error: BaseException, name: str, revision: str | None) -> CheckpointError:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    response: Any = getattr(error, "response", None)
    status = getattr(response, "status_code", 0)
    if isinstance(error, errors.GatedRepoError):
        return UnreachableError(
            f"{name} is gated: accept its terms on huggingface.co, and sign in with `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(f"{name} has no revision {revision!r}")
    unknown = f"{name!r} is neither a folder nor a model that you can reach on the Hugging Face Hub"
    if isinstance(error, errors.HFValidationError):
        return CheckpointError(unknown + f". {OLLAMA_NAMES}" * (":" in name))
    if status in (401, 403, 404) and not isinstance(error, errors.RemoteEntryNotFoundError):
        return UnreachableError(unknown)
    if status == 429 or status >= 500:
        when = f"in {wait:,.0f} seconds" if (wait := _asked_wait(response)) else "later"
        return UnreachableError(f"Can't download {name}, as the Hub is busy (status {status}); try again {when}")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return UnreachableError(f"Can't download {name}, as HF_HUB_OFFLINE is set")
    if isinstance(error, httpx.TransportError | ConnectionError | TimeoutError):
        return UnreachableError(f"Can't download {name}; check the network ({first_line(error)})")
    if isinstance(error, OSError) and error.filename:
        return CheckpointError(f"Can't store {name} in {error.filename}: {first_line(error)}")
    return CheckpointError(f"Downloading {name} failed: {first_line(error)}")
