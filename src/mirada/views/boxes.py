"""Detected objects, drawn on their picture."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from mirada.inputs.images import open_image

# Okabe and Ito's palette, which colour-blind readers can tell apart; all are light enough for black text.
COLOURS = ["#E69F00", "#56B4E9", "#009E73", "#F0E442", "#CC79A7", "#D55E00"]


def draw_boxes(image: Any, boxes: Sequence[tuple[str, float, Sequence[float]]]) -> Image.Image:
    picture = open_image(image)
    pen, unit = ImageDraw.Draw(picture), max(2, round(max(picture.size) / 300))
    font, labels = ImageFont.load_default(7 * unit), list(dict.fromkeys(label for label, _, _ in boxes))
    colours = {label: COLOURS[number % len(COLOURS)] for number, label in enumerate(labels)}
    for label, _, box in boxes:
        pen.rectangle(tuple(box), outline=colours[label], width=unit)
    for label, score, (left, top, _, _) in reversed(boxes):  # captions lie over all boxes, the surest on top
        caption = f"{label} {score:.0%}"
        width, height = pen.textlength(caption, font) + 2 * unit, 9 * unit
        left, top = max(0, min(left, picture.width - width)), top - height if top >= height else top
        pen.rectangle((left, top, left + width, top + height), fill=colours[label])
        pen.text((left + unit, top + height / 2), caption, fill="black", font=font, anchor="lm")
    return picture
