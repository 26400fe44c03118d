"""`mirada detect`: the objects in pictures, listed or drawn."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from mirada.cli.drawing import Drawings
from mirada.cli.flags import InputFlags, ModelFlags, OutputFlags, flag
from mirada.cli.output import aligned
from mirada.cli.reading_commands import prepared
from mirada.cli.rows import Task, run_task, text_column


def detect(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    image: Annotated[str | None, Argument(help="A picture's path.  [default: --input]", show_default=False)] = None,
    threshold: Annotated[float, flag(help="Leave out objects that score less than this.  [default: 0.9]")] = 0.9,
    draw: Annotated[
        Path | None, flag(help="Save the picture with its boxes drawn on it here; for many pictures, name a folder.")
    ] = None,
) -> None:
    """Find the objects in a picture.

    Each is listed with its score, and its left, top, right and bottom edges in pixels.

    Examples:
      mirada detect coffee.png --draw boxes.png
      mirada detect --input photos --out objects.csv
    """
    drawings = Drawings(draw, image, inputs, output)

    def call(loaded: Any, images: list[Any]) -> Any:
        from mirada.views.boxes import draw_boxes

        found = loaded.detect(images, threshold)
        for source, boxes in zip(images, found, strict=True) if drawings else ():
            drawings.save(source, draw_boxes(source, boxes))
        return found

    def cells(boxes: Any) -> list[Any]:
        listed = [{"label": b.label, "score": round(b.score, 4), "box": [round(x, 1) for x in b.box]} for b in boxes]
        return ["; ".join(box.label for box in boxes), listed]

    def lines(boxes: Any) -> str:
        return aligned([[box.label, f"{box.score:.3f}", *(f"{edge:.0f}" for edge in box.box)] for box in boxes])

    task = Task(
        [text_column(inputs)], prepared(model, "detect", call), ["objects", "boxes"], cells, lines, first_batch=1
    )
    run_task(task, None if image is None else [image], inputs, output)
