"""`mirada cache`: what is kept on disk between runs."""

import re
import shutil
import sys
import time
from pathlib import Path
from typing import Annotated, Any

from mirada.cli.flags import flag
from mirada.cli.output import aligned, show_json
from mirada.cli.terminal import show
from mirada.errors import InputError

KERNELS, OLD_KERNELS = "kernels", "old kernels"


def cache(
    clear: Annotated[
        bool, flag("--clear", help="Delete the packed weights, and the kernels that other versions compiled.")
    ] = False,
    model: Annotated[str | None, flag("--model", "-m", help="List or delete only this model's packed weights.")] = None,
    json: Annotated[bool, flag("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List or clear Mirada's cache of packed weights and compiled kernels.

    The cache only makes models start sooner, so it is safe to clear. Downloaded checkpoints are not in it; they are
    in the Hugging Face cache. MIRADA_CACHE sets its folder, and MIRADA_CACHE_GB its size.

    Examples:
      mirada cache
      mirada cache --clear -m HuggingFaceTB/SmolLM2-1.7B-Instruct
    """
    from mirada.disk_cache import folder
    from mirada.machine import size

    limit, items = folder.limit(), _packed_weights(model) + ([] if model else _kernels())
    if model and not items:
        raise InputError(f"The cache holds nothing of {model}; `mirada cache` lists what it does")
    if clear:
        items = [item for item in items if item["kind"] != KERNELS]
        for path in (Path(item["path"]) for item in items):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        for path, _ in [] if model else folder.files(folder.DIGEST, folder.LOCK):
            path.unlink(missing_ok=True)
    total = sum(item["bytes"] for item in items)
    if json:
        return show_json({"folder": str(folder.root()), "limit": limit, "bytes": total, "items": items}, sys.stdout)
    rows = [[item["kind"], item["model"], size(item["bytes"]), item["last_used"]] for item in _summarised(items)]
    table = aligned([["Kind", "Model", "Size", "Last used"], *rows]) + "\n" if rows else ""
    room = f"Packed weights may take {size(limit)}" if limit else "No packed weights are kept"
    ending = f"Removed {size(total)} from {folder.root()}" if clear else f"{size(total)} in {folder.root()}. {room}"
    show(f"{table}{ending}.\n", sys.stdout)


def _packed_weights(model: str | None) -> list[dict[str, Any]]:
    from mirada.disk_cache import entry, folder

    items = []
    for path, stat in folder.files(folder.ENTRY, folder.PARTIAL):
        manifest = entry.unchecked_manifest(path)
        kind = str(manifest.get("precision", "unreadable" if path.suffix == folder.ENTRY else "unfinished"))
        items.append(_item(path, kind, str(manifest.get("model", "")), stat.st_size, stat.st_mtime))
    return [item for item in items if not model or item["model"] == entry.label(model)]


def _kernels() -> list[dict[str, Any]]:
    """Each version of Mirada, of Numba and of Python compiles into a folder of its own."""
    from mirada.kernels.jit import cache_folder

    items = []
    for path in sorted(cache_folder().parent.glob("*")):
        if re.fullmatch("[0-9a-f]{16}", path.name) and path.is_dir():
            stats = [file.lstat() for file in (path, *path.rglob("*"))]
            kind = KERNELS if path == cache_folder() else OLD_KERNELS
            last = max(stat.st_mtime for stat in stats)
            items.append(_item(path, kind, "", sum(stat.st_size for stat in stats), last))
    return items


def _summarised(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With one row for all the old kernels."""
    if not (old := [item for item in items if item["kind"] == OLD_KERNELS]):
        return items
    together = {"bytes": sum(item["bytes"] for item in old), "last_used": max(item["last_used"] for item in old)}
    return [*(item for item in items if item not in old), old[0] | together]


def _item(path: Path, kind: str, model: str, size: int, used: float) -> dict[str, Any]:
    last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(used))
    return {"kind": kind, "model": model, "bytes": size, "last_used": last_used, "path": str(path)}
