"""Flags that change what a model does while it writes."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from mirada.cli.flags import flag
from mirada.errors import InputError

Off = Annotated[
    str | None, flag(help="Attention heads to switch off, as LAYER.HEAD: 4.11,5.1, or in an encoder-decoder cross.3.0.")
]
Ablation = Annotated[
    str | None, flag(help="What replaces the output of the heads that are off: zero or mean.  [default: zero]")
]


def off_options(off: str | None, ablation: str | None) -> dict[str, Any]:
    from mirada.interpret.choices import head_places

    if ablation is not None and not off:
        raise InputError("--ablation needs --off")
    return {"off": head_places(off), "ablation": ablation or "zero"} if off else {}


@dataclass
class InterventionFlags:
    heading: ClassVar = "Ablation and steering"
    off: Off = None
    ablation: Ablation = None
    towards: Annotated[
        list[str] | None, flag(help="Steer the output towards texts like this one. Needs --away. May be repeated.")
    ] = None
    away: Annotated[list[str] | None, flag(help="Steer the output away from texts like this one. May be repeated.")] = (
        None
    )
    strength: Annotated[float | None, flag(help="The multiple of the steering direction to add.  [default: 1]")] = None
    steer_layer: Annotated[
        int | None, flag(help="The layer after which to add it, from 0.  [default: the middle one]")
    ] = None

    def options(self) -> dict[str, Any]:
        options = off_options(self.off, self.ablation)
        if not (self.towards or self.away) and self.strength is None and self.steer_layer is None:
            return options
        if not (self.towards and self.away):
            raise InputError("Steering needs both --towards and --away")
        steer = {"towards": self.towards, "away": self.away, "layer": self.steer_layer}
        return options | {"steer": steer | {"strength": 1 if self.strength is None else self.strength}}
