"""Pictures with a label for each pixel: a folder that holds images/ and masks/, whose files have the same names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mirada.errors import InputError, first_line
from mirada.evaluation.examples import Example
from mirada.tables import Column, read_table
from mirada.tables.columns import find_name

if TYPE_CHECKING:
    import numpy as np

PICTURE_FOLDERS, MASK_FOLDERS = ("images", "imagenes", "imatges"), ("masks", "mascaras", "mascares", "annotations")
UNLABELLED, COLOUR, MOST_CLASSES = 255, 2**24, 255  # a colour's value is COLOUR + its RGB
IGNORED = -100


@dataclass(frozen=True)
class Mask:
    path: Path
    classes: dict[int, str]  # the label of each value in the whole folder, in order

    def pixels(self, labels: Sequence[str]) -> "np.ndarray":
        """[y, x] of positions in `labels`, or IGNORED."""
        import numpy as np

        values = _values(self.path)
        positions = np.full(values.shape, IGNORED)
        for value in self.classes.keys() & set(np.unique(values).tolist()):
            positions[values == value] = labels.index(self.classes[value])
        return positions


def read_masks(folder: Path) -> Iterator[Example]:
    import numpy as np

    from mirada.inputs.images import open_image

    pictures, masks = _files(folder, PICTURE_FOLDERS), _files(folder, MASK_FOLDERS)
    for name in sorted(pictures.keys() ^ masks.keys()):
        raise InputError(f"{pictures[name]} has no mask" if name in pictures else f"{masks[name]} has no picture")
    seen: set[int] = set()
    for name, path in masks.items():
        values, size = _values(path), open_image(pictures[name]).size
        if values.shape[::-1] != size:
            raise InputError("{} is {} × {}, but its picture is {} × {}".format(path, *values.shape[::-1], *size))
        seen.update(np.unique(values).tolist())
        if len(seen) > MOST_CLASSES:
            raise InputError(f"{path} brings the masks past {MOST_CLASSES} values; save them without smoothing")
    classes = _classes(folder, seen)
    return (Example(str(path), path, Mask(masks[name], classes)) for name, path in pictures.items())


def _classes(folder: Path, seen: set[int]) -> dict[int, str]:
    """255 marks unlabelled pixels, except in black-and-white masks."""
    black_and_white = seen <= {0, UNLABELLED}
    values = sorted({0, UNLABELLED} if black_and_white else seen - {UNLABELLED})
    if not (listing := folder / "labels.txt").is_file():
        names = ["background", "object"] if black_and_white else []
        return dict(zip(values, names or map(_unnamed, values), strict=True))
    with read_table(listing, wanted=[Column("label")], format="text") as table:
        names = [row.inputs[0] for row in table if row.inputs[0]]
    numbered = not black_and_white and values[-1] < len(names)
    if len(set(names)) < len(names) or not (numbered or len(names) == len(values)):
        raise InputError(f"{listing} must have a different name for each of {', '.join(map(_unnamed, values))}")
    return dict(enumerate(names) if numbered else zip(values, names, strict=True))


def _unnamed(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def _values(path: Path) -> "np.ndarray":
    """[y, x]: a palette's index, a grey level, or a colour."""
    import numpy as np
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=["PNG", "BMP", "GIF", "TIFF"]) as opened:
            mask = ImageOps.exif_transpose(opened)
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise InputError(f"{path} can't be read as a mask in PNG, BMP, GIF or TIFF: {first_line(error)}") from None
    if mask.mode in ("P", "L") or mask.mode.startswith("I"):
        return np.asarray(mask).astype(np.int32)
    red, green, blue = np.asarray(mask.convert("RGB"), np.int32).transpose(2, 0, 1)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16 | green << 8 | blue))


def _files(folder: Path, names: tuple[str, ...]) -> dict[str, Path]:
    present = [each.name for each in folder.iterdir() if each.is_dir()] if folder.is_dir() else []
    found = next((match for name in names if (match := find_name(name, present))), None)
    if found is None:
        raise InputError(f"{folder} has no folder {names[0]}/; segment needs images/ and masks/, with the same names")
    files: dict[str, Path] = {}
    with read_table(folder / found, wanted=[Column("image")]) as table:
        for path in (Path(row.inputs[0]) for row in table):
            name = path.relative_to(folder / found).with_suffix("").as_posix().casefold().removesuffix("_mask")
            if files.setdefault(name, path) != path:
                raise InputError(f"{path} and {files[name]} have the same name, so they can't be told apart")
    return files
