"""What one forward pass computed, as arrays."""

from typing import Any, NamedTuple

import numpy as np

from mirada.engine.scoring import SCORED_ROWS
from mirada.errors import InputError
from mirada.interpret.lens import Lens, probabilities
from mirada.interpret.sites import checked_index
from mirada.interpret.sublayers import Sublayers
from mirada.interpret.trace_input import TraceInput
from mirada.machine import require_memory
from mirada.tasks.prompts import checked_top
from mirada.tasks.results import Label
from mirada.views.attention_maps import Maps
from mirada.views.attention_view import FEWER_LAYERS, Attention


class States(NamedTuple):
    """Of one stack, each [token, width]."""

    embedding: np.ndarray
    outputs: dict[int, np.ndarray]  # of the chosen blocks
    last: np.ndarray
    depth: int


class TraceArrays(Attention):
    """`kind` is "self", or for an encoder-decoder "encoder", "decoder" or "cross". Layers and heads count from 0."""

    def __init__(
        self,
        title: str,
        traced: TraceInput,
        maps: list[Maps],
        states: dict[str, States],
        lens: Lens,
        intact: np.ndarray | None,
        sublayers: Sublayers | None = None,
    ) -> None:
        super().__init__(maps, title)
        self._picture, self._states, self._lens, self._intact = traced.picture, states, lens, intact
        self._sides, self._sublayers = traced.sides, sublayers
        sides = list(traced.sides.values())
        self._output_side, self._output = sides[-1], list(states.values())[-1]
        self.tokens, self.ids = sides[0].tokens, sides[0].ids
        self.target_tokens = sides[1].tokens if sides[1:] else None
        self.target_ids = sides[1].ids if sides[1:] else None
        self.tabs = ("picture",) * bool(self._picture) + ("overview", "head", "steps")
        self.tabs += ("alignment",) * any(each.written for each in maps)
        self.tabs += ("layers",) * (lens.names_outputs or intact is not None)
        self.tabs += tuple(sublayers.views(lens) if sublayers else ())

    def layers(self, kind: str = "self", having: str = "attention") -> list[int]:
        """The numbers of the traced layers that have attention, "neurons" or "experts": the arrays' first axis."""
        if having == "attention":
            return [layer.number for layer in self._of(kind).layers]
        if having not in ("neurons", "experts"):
            raise InputError(f"having must be attention, neurons or experts, not {repr(having)[:60]}")
        return list(getattr(self._parts, having)[self._side_of(kind)])

    def attention(self, kind: str = "self") -> np.ndarray:
        """[layer, head, query, key]"""
        maps = self._of(kind)
        shape = len(maps.layers), len(maps.layers[0].q), len(maps.queries), len(maps.keys)
        require_memory(4 * int(np.prod(shape)), "The array of attention weights", FEWER_LAYERS)
        weights = np.empty(shape, np.float32)
        for place, layer in enumerate(maps.layers):
            weights[place] = layer.weights()
        return weights

    def queries(self, kind: str = "self") -> np.ndarray:
        """[layer, head, token, size], as they enter the dot product: after any norm and rotation."""
        return self._stacked(kind, "q")

    def keys(self, kind: str = "self") -> np.ndarray:
        """[layer, key-value head, token, size]. Neighbouring query heads may share one."""
        return self._stacked(kind, "k")

    def values(self, kind: str = "self") -> np.ndarray:
        return self._stacked(kind, "v")

    def hidden_states(self, kind: str = "self") -> np.ndarray:
        """[1 + layer, token, width]: the embedding, and then each traced block's output, before any final norm."""
        stack = self._states[self._side_of(kind)]
        return np.stack([stack.embedding, *stack.outputs.values()])

    def head_outputs(self, kind: str = "self") -> np.ndarray:
        """[layer, head, token, width]: each head's part of its layer's output. The output's bias is in none."""
        return self._parts.head_outputs(self._of(kind).kind)

    def activations(self, kind: str = "self") -> np.ndarray:
        """[layer, token, neuron]: each feed-forward network's hidden layer, after its activation and any gate."""
        lack = "plain feed-forward network; for a mixture of experts, see routing"
        return self._by_layer(self._parts.activations(self._side_of(kind)), lack)

    def routing(self, kind: str = "self") -> np.ndarray:
        """[layer, token, expert]: the weight that the router gave each expert, which is 0 unless it was chosen."""
        return self._by_layer(self._parts.routing(self._side_of(kind)), "mixture of experts")

    def direct_effects(
        self, answer: Any = None, against: Any = None, *, at: str = "heads", kind: str = "self", position: int = -1
    ) -> np.ndarray:
        """[layer, head]: what each head adds to the logit of `answer` less that of `against`, by no later layer.

        The defaults are the likeliest output, and the mean of all. At "attention" or "feed_forward", it is [layer].
        """
        if at not in ("heads", "attention", "feed_forward"):
            raise InputError(f"at must be heads, attention or feed_forward, not {repr(at)[:60]}")
        if self._states[self._side_of(kind)] is not self._output:
            raise InputError('The encoder reaches the logits only through the decoder; choose "decoder" or "cross"')
        lens, count = self._lens, len(self._output_side.tokens)
        places = self._read_places([checked_index(position, count, "positions") % count])
        answers = self._likeliest(places) if answer is None else [lens.output(answer)]
        effects = self._parts.direct_effects(lens, places, answers, None if against is None else lens.output(against))
        name = "feed_forward" if at == "feed_forward" else "cross_attention" if kind == "cross" else "attention"
        found = effects.by_head if at == "heads" else effects.whole
        return np.stack([found[key][0] for key in sorted(found) if key[0] == name])

    def habits(self, kind: str = "self") -> dict[str, np.ndarray]:
        """[layer, head] for each pattern, such as "previous" or "induction": the share of attention that follows it."""
        maps = self._of(kind)
        found = [maps.habits(layer.weights()) for layer in maps.layers]
        return {name: np.stack([each[name] for each in found]).astype(np.float32) for name in found[0]}

    def rollout(self, kind: str = "self") -> np.ndarray:
        """[token, input token]: attention multiplied through all layers (Abnar and Zuidema 2020).

        Each layer is the mean of its heads, averaged with the identity, which stands for the residual connection.
        """
        maps = self._of(kind)
        if not self._rolls_out(maps):
            raise InputError(
                "Rollout is for self-attention, and needs attention in every layer, and a trace of them all"
            )
        flow = identity = np.eye(len(maps.keys), dtype=np.float32)
        for layer in maps.layers:
            flow = (layer.weights().mean(0) + identity) / 2 @ flow
        return flow

    def alignment(self, layer: int | None = None, head: int | None = None) -> np.ndarray:
        """[written token, source token]: cross-attention, as the mean of all layers and heads unless one is chosen.

        Idle heads rest on the same few tokens whatever is written. So special tokens get 0, each column loses its
        lower quartile, and rows are scaled back to a sum of 1. A recurrent model's one head is never idle, and stays.
        """
        chosen = self.view("alignment", layer=layer, head=head).start
        maps, head = self._of(chosen["kind"]), None if chosen.get("head") == -1 else head
        layers = maps.layers if layer is None else [maps.layer(layer)]
        weights = np.mean([each.weights().mean(0) if head is None else each.weights()[head] for each in layers], 0)
        if not maps.sinks:
            return weights
        if len(weights) >= 4:
            weights = (weights - np.quantile(weights, 0.25, axis=0, method="lower")).clip(0)
        weights[:, maps.special] = 0
        return weights / weights.sum(-1, keepdims=True).clip(1e-30)

    def logits(self, layer: int | None = None) -> np.ndarray:
        """[position, output] of the whole model, or as if it ended after `layer`."""
        return self._lens.logits(self._state(layer))

    def predictions(self, layer: int | None = None, top: int = 5) -> list[list[Label]]:
        """The likeliest tokens or labels at each position, from the whole model, or as if it ended after `layer`."""
        state, top = self._state(layer), checked_top(top)
        parts = [state] if self._lens.pools else np.split(state, range(SCORED_ROWS, len(state), SCORED_ROWS))
        return [self._lens.best(row, top) for part in parts for row in self._lens.logits(part)]

    @property
    def change(self) -> np.ndarray:
        """For each position, how far switching heads off moved the last hidden state, as a share of its length."""
        intact = self._output.last if self._intact is None else self._intact
        return np.linalg.norm(self._output.last - intact, axis=1) / np.linalg.norm(intact, axis=1).clip(1e-30)

    def before_and_after(self, answer: Any, position: int = -1) -> tuple[float, float]:
        """The probability of any token or label, with all heads and with those that are off."""
        output, count = self._lens.output(answer), len(self._output_side.tokens)
        rows = slice(None) if self._lens.pools else [checked_index(position, count, "positions")]
        before, after = (self._output.last if x is None else x for x in (self._intact, None))
        return tuple(probabilities(self._lens.logits(x[rows])[0], [output])[0] for x in (before, after))  # type: ignore[return-value]

    @property
    def _parts(self) -> Sublayers:
        if self._sublayers is None:
            raise InputError(
                f"{self.title} is a recurrent encoder-decoder, which has no heads or feed-forward networks"
            )
        return self._sublayers

    def _side_of(self, kind: str) -> str:
        side = kind if kind in ("encoder", "decoder") and len(self._states) > 1 else self._of(kind).kind
        return side if side in self._states else list(self._states)[-1]

    def _by_layer(self, arrays: dict[int, np.ndarray], lack: str) -> np.ndarray:
        if not arrays:
            raise InputError(f"The traced layers of {self.title} have no {lack}")
        if len({array.shape for array in arrays.values()}) > 1:
            raise InputError("These layers differ in size; trace layers of one size, with layers=[…]")
        return np.stack(list(arrays.values()))

    def _read_places(self, places: list[int]) -> list[int]:
        """A head that labels the whole input reads one end of it."""
        if not self._lens.pools:
            return places
        return [0 if self._lens.head.pooling == "first" else len(self._output_side.tokens) - 1]

    def _likeliest(self, places: list[int]) -> list[int]:
        return self._lens.logits(self._output.last[slice(None) if self._lens.pools else places]).argmax(-1).tolist()

    def _state(self, layer: int | None) -> np.ndarray:
        if layer is not None and layer not in list(self._output.outputs):
            raise InputError(
                f"There is no layer {layer!r} here; choose from {', '.join(map(str, self._output.outputs))}"
            )
        return self._output.last if layer is None else self._output.outputs[layer]

    def _stacked(self, kind: str, part: str) -> np.ndarray:
        arrays = [getattr(layer, part) for layer in self._of(kind).layers]
        if len({array.shape for array in arrays}) > 1:
            raise InputError("These layers' heads differ in size; trace layers of one size, with layers=[…]")
        return np.stack(arrays)

    def _rolls_out(self, maps: Maps) -> bool:
        depth = self._states.get(maps.kind, self._output).depth
        return maps.kind != "cross" and len(maps.layers) == depth
