"""A label for each pixel, drawn over its picture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from mirada.inputs.images import open_image
from mirada.views.boxes import COLOURS

GOLDEN_ANGLE = 137.5  # degrees of hue, which keep any number of colours apart


def draw_mask(image: Any, mask: np.ndarray, labels: Sequence[str]) -> Image.Image:
    """Each label tints its pixels, and a key in the corner names those that occur."""
    more = (f"hsl({n * GOLDEN_ANGLE % 360:.0f}, 70%, 65%)" for n in range(len(COLOURS), len(labels)))
    colours = np.array([ImageColor.getrgb(colour) for colour in (*COLOURS, *more)], np.uint8)
    picture = Image.blend(open_image(image), Image.fromarray(colours[mask]), 0.5)
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 250))
    font = ImageFont.load_default(8 * unit)
    for row, label in enumerate(np.unique(mask).tolist()):
        top, width = row * 10 * unit, pen.textlength(labels[label], font) + 2 * unit
        pen.rectangle((0, top, width, top + 10 * unit), fill=tuple(colours[label].tolist()))
        pen.text((unit, top + 5 * unit), labels[label], fill="black", font=font, anchor="lm")
    return picture
