"""`mirada segment`: a label for each pixel, summed up or drawn."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from mirada.cli.drawing import Drawings
from mirada.cli.flags import InputFlags, ModelFlags, OutputFlags, flag
from mirada.cli.output import aligned
from mirada.cli.reading_commands import prepared
from mirada.cli.rows import Task, run_task, text_column


def segment(
    inputs: InputFlags,
    output: OutputFlags,
    model: ModelFlags,
    image: Annotated[str | None, Argument(help="A picture's path.  [default: --input]", show_default=False)] = None,
    draw: Annotated[
        Path | None, flag(help="Save the picture with its mask drawn on it here; for many pictures, name a folder.")
    ] = None,
) -> None:
    """Label each pixel of a picture, with a model from `mirada train segment`.

    This prints each label's share of the picture.

    Examples:
      mirada segment cat.png -m my-model --draw mask.png
    """
    drawings = Drawings(draw, image, inputs, output)

    def shares(loaded: Any, source: Any) -> dict[str, float]:
        import numpy as np

        from mirada.views.masks import draw_mask

        mask, labels = loaded.segment(source), loaded.info()["labels"]
        if drawings:
            drawings.save(source, draw_mask(source, mask, labels))
        counts = np.bincount(mask.ravel())
        return {labels[at]: round(float(counts[at] / mask.size), 4) for at in np.argsort(-counts) if counts[at]}

    def call(loaded: Any, images: list[Any]) -> Any:
        return [shares(loaded, source) for source in images] or loaded.segment([])

    def lines(found: dict[str, float]) -> str:
        return aligned([[label, f"{share:.1%}"] for label, share in found.items()])

    prepare = prepared(model, "segment", call)
    task = Task([text_column(inputs)], prepare, ["labels", "shares"], lambda x: ["; ".join(x), x], lines, first_batch=1)
    run_task(task, None if image is None else [image], inputs, output)
