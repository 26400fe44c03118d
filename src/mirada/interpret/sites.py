"""Where a network's attention layers are, and which layers and heads a user's numbers mean."""

from collections import defaultdict
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mirada.errors import InputError
from mirada.nn import DotProductAttention
from mirada.nn.mixers import Recurrence
from mirada.tasks.loaded import LoadedModel


def stacks(model: LoadedModel) -> dict[str, Any]:
    return {side: getattr(model.network, side) for side in ("encoder", "decoder") if hasattr(model.network, side)}


def require_blocks(model: LoadedModel, what: str) -> None:
    if model.recurrent:
        raise InputError(f"{what} is for Transformers, and {model.name} is a recurrent encoder-decoder")


class Kind(NamedTuple):
    stack: str
    attends_to: str
    layers: dict[int, Any]  # the dot-product attention of each block that has one
    paths: dict[int, str]
    depth: int

    def among(self, chosen: dict[str, list[int]]) -> list[int]:
        return [number for number in chosen[self.stack] if number in self.layers]

    @property
    def sublayer(self) -> str:
        return "attention" if self.stack == self.attends_to else "cross_attention"

    def listed(self) -> str:
        return ", ".join(map(str, self.layers))


def attention_kinds(stacks: dict[str, Any]) -> dict[str, Kind]:
    kinds = {side: _kind(side, side, stack) for side, stack in stacks.items()}
    if len(kinds) == 1:
        return {"self": kinds.popitem()[1]}
    return kinds | {"cross": _kind("decoder", "encoder", stacks["decoder"])}


def _kind(side: str, attends_to: str, stack: Any) -> Kind:
    """Layers are found by their type, as a user may have wrapped them."""
    layers, paths = {}, {}
    for number, block in enumerate(stack.blocks):
        inside = dict(block.named_modules(prefix=f"{side}.blocks.{number}", remove_duplicate=False))
        found = [
            path
            for path, module in inside.items()
            if isinstance(module, DotProductAttention) and (".cross_attention" in path) == (side != attends_to)
        ]
        if len(found) == 1:
            layers[number], paths[number] = inside[found[0]], found[0]
        elif found or not any(isinstance(module, Recurrence) for module in inside.values()):
            raise InputError(f"A trace needs one of Mirada's attention layers in each of the {side}'s blocks")
    return Kind(side, attends_to, layers, paths, len(stack.blocks))


def chosen_layers(layers: Any, depths: dict[str, int]) -> dict[str, list[int]]:
    """Negative numbers count from the end. Where one stack is shorter, it goes without the layers that it lacks."""
    deepest = max(depths.values())
    wanted = range(deepest) if layers is None else layers if np.iterable(layers) else [layers]
    numbers = [checked_index(number, deepest, "layers") for number in wanted]
    if not numbers:
        raise InputError("Choose at least one layer")
    return {side: sorted({n % depth for n in numbers if -depth <= n < depth}) for side, depth in depths.items()}


def chosen_heads(off: Any, kinds: dict[str, Kind]) -> dict[str, set[int]]:
    """By the path of their attention."""
    chosen = defaultdict(set)
    form = "(layer, head)" if "self" in kinds else f"(kind, layer, head), where the kind is {' or '.join(kinds)}"
    for entry in [] if off is None else off if np.iterable(off) else [off]:
        entry = entry.tolist() if isinstance(entry, np.ndarray) else entry
        place = ["self", *entry][-3:] if isinstance(entry, tuple | list) and len(entry) <= 3 else []
        if len(place) != 3 or not isinstance(place[0], str) or place[0] not in kinds:
            raise InputError(f"Each head to switch off must be {form}, not {repr(entry)[:60]}")
        kind = kinds[place[0]]
        number = checked_index(place[1], kind.depth, "layers") % kind.depth
        if number not in kind.layers:
            raise InputError(f"Layer {number} has no attention; the layers that do are {kind.listed()}")
        heads = kind.layers[number].config.heads
        chosen[kind.paths[number]].add(checked_index(place[2], heads, "heads") % heads)
    return dict(chosen)


def checked_index(number: Any, count: int, what: str) -> int:
    if not isinstance(number, Integral) or not -count <= int(number) < count:
        raise InputError(f"The model's {what} are numbered from 0 to {count - 1}, so there is no {repr(number)[:60]}")
    return int(number)
