"""`mirada info`: a model's shape and abilities, or this installation's."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import mirada
from mirada.cli.flags import ModelFlags, OutputFlags, flag
from mirada.cli.output import aligned, opened, show_json
from mirada.cli.rows import writes_json
from mirada.cli.terminal import show
from mirada.cli.viewing import deliver, label_language, saves_view
from mirada.errors import InputError

if TYPE_CHECKING:
    from mirada.model import Model

MOST_LISTED = 12


def info(
    output: OutputFlags,
    model: ModelFlags,
    name: Annotated[str | None, Argument(help="The model to describe, as for --model.", show_default=False)] = None,
    diagram: Annotated[
        bool, flag("--diagram", help="Draw the model's blocks. --out may be .html, .png or .svg.")
    ] = False,
) -> None:
    """Describe a model's shape and tasks, or this machine and the default models.

    Examples:
      mirada info
      mirada info google-t5/t5-small --diagram
    """
    model.model = name or model.model
    if diagram:
        return _draw(output, model)
    with opened(output) as out:
        facts = _without_weights(model).info() if model.model else _installation(model.language)
        if writes_json(output):
            show_json(facts, out)
        else:
            show(aligned([[key.replace("_", " "), _readable(value)] for key, value in facts.items()]) + "\n", out)


def _draw(output: OutputFlags, model: ModelFlags) -> None:
    if not model.model:
        raise InputError("--diagram needs a model, as in: mirada info openai-community/gpt2 --diagram")
    saves_view(output)
    view = _without_weights(model).diagram()
    view.language = label_language(model.language)
    deliver(
        view,
        output,
        model.language,
        lambda: {"parameters": view.parameters, "stacks": view.columns},
        lambda _: str(view),
    )


def _without_weights(flags: ModelFlags) -> "Model":
    """So that a model too large for this machine can still be described."""
    from mirada.checkpoints import Checkpoint
    from mirada.engine.placement import Placement
    from mirada.model import Model
    from mirada.tasks.loaded import LoadedModel
    from mirada.tasks.routing import Named

    assert flags.model
    placement = Placement.choose(flags.precision, flags.device, flags.threads)
    return Model(Named(LoadedModel(Checkpoint(flags.model, flags.revision), placement, weights=False)))


def _installation(language: str | None) -> dict[str, Any]:
    import torch

    from mirada import catalogue, machine
    from mirada.inputs.languages import code
    from mirada.kernels.jit import cache_folder
    from mirada.kernels.target import TARGET

    def default(task: str) -> str:
        unstated = None if task in catalogue.ONE_SPACE else "en"
        return catalogue.default_model(task, code(language) if language else unstated)

    return {
        "mirada": mirada.__version__,
        "pytorch": torch.__version__,
        "kernels": TARGET.name,
        "kernel_cache": str(cache_folder()),
        "threads": machine.usable_cores(),
        "free_memory": machine.size(machine.free_memory()),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        **{f"{task}_model": default(task) for task in catalogue.FOR_TEXT},
        **{f"{task}_model_for_pictures": name for task, name in catalogue.FOR_PICTURES.items()},
    }


def _readable(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value[:MOST_LISTED]) + (f", … ({len(value):,} in all)" if len(value) > MOST_LISTED else "")
    return f"{value:,}" if isinstance(value, int) else str(value)
