"""Which file a GGUF model's name means: one on disk, or for "owner/repo:Q4_K_M", one in the cache or on the Hub."""

import glob
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mirada.checkpoints import hub
from mirada.checkpoints.gguf.file_names import labels, matching, shard_names
from mirada.checkpoints.snapshot import Snapshot
from mirada.errors import CheckpointError
from mirada.machine import require_memory
from mirada.storage import as_path

MAGIC = b"GGUF"
ON_HUB = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+):(\S+)")  # ollama puts the host first


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """A file needs no suffix, as Ollama's have none."""
    path = as_path(name)
    with suppress(OSError):
        if path.is_dir():
            return False
        if path.is_file() and path.suffix.lower() != ".gguf":
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return path.suffix.lower() == ".gguf" or (isinstance(name, str) and bool(ON_HUB.fullmatch(name)))


def locate(
    name: str | os.PathLike[str], revision: str | None, check: Callable[[str], object] = lambda architecture: None
) -> Path:
    """`check` can refuse the architecture that the Hub reports, before anything is downloaded."""
    if (path := as_path(name)).exists() or not isinstance(name, str) or not (found := ON_HUB.fullmatch(name)):
        return path
    repository, label = found.groups()
    with hub.explained(repository, revision):
        cached = Snapshot.of_revision(repository, revision)
    listed = matching(cached.listing, label) if cached else []
    if cached and len(listed) == 1 and _is_whole(cached.folder, listed[0]):
        return cached.folder / listed[0]
    try:
        with hub.explained(repository, revision):
            return _download(repository, label, revision, cached.folder.name if cached and listed else None, check)
    except hub.UnreachableError:
        if cached and not cached.listing:  # another program fetched it
            present = matching([file.relative_to(cached.folder).as_posix() for file in cached.folder.rglob("*")], label)
            if len(present) == 1 and _is_whole(cached.folder, present[0]):
                return cached.folder / present[0]
        raise


def _download(
    repository: str, label: str, revision: str | None, commit: str | None, check: Callable[[str], object]
) -> Path:
    from huggingface_hub import errors, list_repo_tree, snapshot_download

    try:  # a cached commit is completed, not replaced by a newer one
        facts = hub.wait_for_hub(repository, commit := commit or revision)
    except errors.RevisionNotFoundError:  # unless the Hub has forgotten it
        facts = hub.wait_for_hub(repository, commit := revision)
    sizes = {
        each.path: getattr(each, "size", 0) for each in list_repo_tree(repository, revision=commit, recursive=True)
    }
    if len(found := matching(sizes, label)) > 1:
        raise CheckpointError(f"{repository} has several {label} files; name one after the colon: {', '.join(found)}")
    if not found:
        others = f"it has {', '.join(labels(sizes))}" if labels(sizes) else "load it without the colon"
        raise CheckpointError(f"{repository} has no {label} file in GGUF format; {others}")
    # The Hub describes one of the repository's files, which may be a vision tower.
    if isinstance(architecture := (facts.gguf or {}).get("architecture"), str) and architecture != "clip":
        check(architecture)
    files = shard_names(found[0])
    require_memory(sum(sizes.get(file) or 0 for file in files), f"{repository}:{label}", "choose a smaller file")
    print(f"Downloading {repository}:{label}.", file=sys.stderr)
    hub.prefetch.get()(repository, commit, {file: sizes.get(file) or 0 for file in files})
    return Path(snapshot_download(repository, revision=commit, allow_patterns=list(map(glob.escape, files)))) / files[0]


def _is_whole(folder: Path, first: str) -> bool:
    return all((folder / file).is_file() for file in shard_names(first))
