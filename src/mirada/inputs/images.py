"""Pictures: opened upright and in RGB, then sized and scaled as a checkpoint's preprocessor_config.json says."""

import io
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mirada.errors import CheckpointError, InputError, first_line
from mirada.storage import as_path

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM"]  # not those that Pillow hands to other programs
MAX_SIDE, MAX_RESIZED_PIXELS = 4096, 2**26
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5},
    "dinov2": {"size": {"shortest_edge": 256}, "resample": 3, "do_center_crop": True, "crop_size": 224, **IMAGENET},
    "detr": {"size": 800, "max_size": 1333, "resample": 2, **IMAGENET},
}


def is_image(value: Any) -> bool:
    """A string counts only if it names a picture that exists."""
    if isinstance(value, str):
        return os.path.splitext(value)[1].lower() in SUFFIXES and os.path.isfile(value)  # noqa: PTH113, PTH122 (never raise)
    return isinstance(value, Image.Image | os.PathLike | bytes) or getattr(value, "ndim", 0) >= 2


def open_image(source: Any) -> Image.Image:
    """From a path, a file's bytes, a Pillow image, or an array [y, x] or [y, x, channel]."""
    with _opening(str(source)[:200] if isinstance(source, str | os.PathLike) else "The picture"):
        if isinstance(source, str | os.PathLike | bytes):
            file = io.BytesIO(source) if isinstance(source, bytes) else as_path(source)
            with Image.open(file, formats=FORMATS) as opened:
                return _to_rgb(ImageOps.exif_transpose(opened))
        return _to_rgb(ImageOps.exif_transpose(source) if isinstance(source, Image.Image) else _from_array(source))


def count_pixels(file: bytes) -> int:
    """From the header alone, since a small file may hold a huge picture."""
    with _opening("The picture"), Image.open(io.BytesIO(file), formats=FORMATS) as opened:
        return opened.width * opened.height


@contextmanager
def _opening(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not a picture in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise InputError(f"{name} can't be read as a picture: {first_line(error)}") from None


def _from_array(source: Any) -> Image.Image:
    array = np.asarray(source)
    if array.ndim not in (2, 3) or array.dtype.kind not in "fiu" or (array.ndim == 3 and array.shape[2] > 4):
        raise ValueError("expected a path, bytes, a Pillow image, or an array [y, x] or [y, x, channel]")
    if array.dtype != np.uint16:
        array = array * 255 if array.dtype.kind == "f" and array.max() <= 1 else array
        if not 0 <= array.min() <= array.max() <= 255:
            raise ValueError("its values must lie from 0 to 255, or from 0 to 1")
        array = array.round().astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _to_rgb(image: Image.Image) -> Image.Image:
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255, not scale them
        values = np.asarray(image, np.float32)
        white = (
            1 if image.mode == "F" and values.max() <= 1 else 65535 if "16" in image.mode else max(values.max(), 255)
        )
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class Preprocessor:
    def __init__(self, stored: Mapping[str, Any], model_type: str, image_size: int | None) -> None:
        defaults = DEFAULTS[model_type] | ({"size": image_size} if model_type == "vit" and image_size else {})
        settings = defaults | {key: value for key, value in stored.items() if value is not None}
        try:
            size: Any = settings["size"]
            if model_type == "detr" and not isinstance(size, dict):
                size = {"shortest_edge": size, "longest_edge": settings["max_size"]}
            by_edge = isinstance(size, dict) and size.get("shortest_edge")
            self._edges = _sides([size["shortest_edge"], size.get("longest_edge") or MAX_SIDE]) if by_edge else None
            self._capped = bool(by_edge and size.get("longest_edge"))
            self._size = None if by_edge else _sides(size)
            self._resizes = settings.get("do_resize", True)
            self._crop = _sides(settings["crop_size"]) if settings.get("do_center_crop") else None
            self._resample = Image.Resampling(settings["resample"])
            scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
            mean, std = (
                (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
            )
            # A channel has only 256 values, so they are scaled once.
            with np.errstate(all="ignore"):
                values = (np.arange(256)[:, None] * scale - mean) / std
                self._values = np.broadcast_to(values, (256, 3)).T.astype(np.float32)
            if not np.isfinite(self._values).all():
                raise ValueError("rescale_factor, image_mean and image_std must give finite pixels")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise CheckpointError(f"preprocessor_config.json has a setting that Mirada can't use: {error}") from None

    def __call__(self, image: Image.Image) -> np.ndarray:
        """[channel, y, x]"""
        bands = self.sized(image).split()
        return np.stack([values.take(band) for values, band in zip(self._values, bands, strict=True)])

    def sized(self, image: Image.Image) -> Image.Image:
        """The picture as the model sees it."""
        size = (self._size or self._fitted(*image.size)) if self._resizes else image.size
        if size[0] * size[1] > MAX_RESIZED_PIXELS or (not self._crop and max(size) > MAX_SIDE):
            raise InputError(f"A picture of {image.width} × {image.height} is too long or too large for this model")
        image = image.resize(size, self._resample)
        if self._crop:
            left, top = (size[0] - self._crop[0]) // 2, (size[1] - self._crop[1]) // 2
            image = image.crop((left, top, left + self._crop[0], top + self._crop[1]))
        return image

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        assert self._edges
        short, long = sorted((width, height))
        target = min(self._edges[0], self._edges[1] * short / long) if self._capped else self._edges[0]
        if round(target) == short:
            return width, height
        short, long = max(1, round(target)), int(target * long / short)
        return (short, long) if width < height else (long, short)


def _sides(size: Any) -> tuple[int, int]:
    """Width and height, from one number, two, or transformers' dict."""
    first, second = (size["width"], size["height"]) if isinstance(size, dict) else np.broadcast_to(size, 2).tolist()
    if not all(isinstance(side, int) and 0 < side <= MAX_SIDE for side in (first, second)):
        raise ValueError(f"sizes must be from 1 to {MAX_SIDE}")
    return first, second
