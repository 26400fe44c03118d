"""Where the commands that draw on pictures put their drawings."""

from pathlib import Path
from typing import Any

from mirada.cli.flags import InputFlags, OutputFlags
from mirada.errors import InputError
from mirada.storage import check_target, is_same_file, new_file

PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp")


class Drawings:
    """One picture file, which --out may name too, or a folder of them. False if none was asked for."""

    def __init__(self, place: Path | None, image: str | None, inputs: InputFlags, output: OutputFlags) -> None:
        if _is_picture(output.out):
            place, output.out = output.out, None
        if _is_picture(place) and image is None and not _is_picture(inputs.input):
            raise InputError("For several pictures, --draw takes a folder")
        if place and inputs.input and place.resolve().is_relative_to(inputs.input.resolve()):
            raise InputError(f"The drawings would replace or join the input's pictures; draw outside {inputs.input}")
        if place and not inputs.resume:
            check_target(place, output.overwrite)
        self._place, self._overwrite = place, output.overwrite
        self._taken = set(place.glob("*.png")) if place and inputs.resume else set()

    def __bool__(self) -> bool:
        return self._place is not None

    def save(self, source: Any, drawing: Any) -> None:
        assert self._place
        stem, numbers = Path(source).stem, range(1, len(self._taken) + 2)
        names = (self._place / f"{stem}{f'-{n}' if n > 1 else ''}.png" for n in numbers)
        name = self._place if _is_picture(self._place) else next(name for name in names if name not in self._taken)
        if is_same_file(name if name == self._place else self._place / Path(source).name, source):
            raise InputError(f"The drawing could replace an input picture such as {source}; draw in another place")
        self._taken.add(name)
        with new_file(name, self._overwrite) as path:
            drawing.save(path)


def _is_picture(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in PICTURE_ENDINGS
