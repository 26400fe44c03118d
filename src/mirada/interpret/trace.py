"""A trace as a page and as pictures. Its arrays are in `trace_arrays.py`."""

from typing import TYPE_CHECKING, Any, Self

from mirada.errors import InputError
from mirada.interpret import trace_plots, trace_sections
from mirada.interpret.lens import NO_OBJECT
from mirada.interpret.sites import checked_index
from mirada.interpret.trace_arrays import TraceArrays
from mirada.tasks.results import Label
from mirada.views.arrays import packed

if TYPE_CHECKING:
    from mirada.views.plots import Plot

PART_VIEWS = ("layers", "effects", "neurons", "experts")  # each has a section of its own, and covers every layer


class Trace(TraceArrays):
    """`kind` is "self", or for an encoder-decoder "encoder", "decoder" or "cross". Layers and heads count from 0."""

    _watched: int | None = None  # the output that the views of predictions and effects follow

    def view(self, name: str, *, watch: Any = None, **places: Any) -> Self:
        """Opened at one of `tabs`, and at a `kind`, `layer`, `head` and `token`.

        `watch` is a token or a label for the views of predictions and effects to follow, in place of the likeliest.
        """
        if name not in PART_VIEWS:
            chosen = super().view(name, **places)
        else:
            layer, token = places.pop("layer", None), places.pop("token", None)
            chosen = super().view(name, **places)
            if layer is not None:
                self._state(layer)
                chosen.start["layer"] = int(layer)
            if token is not None:
                count = len(self._output_side.tokens)
                chosen.start["place"] = checked_index(token, count, "positions") % count
            if places.get("kind") is None:
                del chosen.start["kind"]
        chosen._watched = self._watched if watch is None else self._lens.output(watch)
        return chosen

    def sections(self) -> dict[str, Any]:
        return {name: self.section(name) for name in ("attention", *PART_VIEWS) if name in ("attention", *self.tabs)}

    def section(self, name: str) -> Any:
        """One of `sections`, for the lab, which shows one at a time."""
        if name == "attention":
            picture = {"picture": self._picture_section()} if self._picture else {}
            return super().sections()["attention"] | picture
        if name == "layers":
            return self._layers_section()
        if name == "effects":
            section = self._effects_section()
            return section | {"kinds": [each | {"values": packed(each["values"])} for each in section["kinds"]]}
        found = self._parts.activations if name == "neurons" else self._parts.routing
        sides = ((side, self._sides[side].tokens, found(side)) for side in reversed(self._sides))
        return [getattr(trace_sections, name)(*each) for each in sides if each[-1]]

    def draw(self, plot: "Plot") -> None:
        layer, head, words = self.start.get("layer"), self.start.get("head", -1), plot.words
        if self.tab == "alignment":
            maps, weights = self._of("cross"), self.alignment(layer, None if head < 0 else head)
            title = f"{words['layer']} {words['mean'] if layer is None else layer} · "
            title += f"{words['head']} {words['mean'] if head < 0 else head}"
            axes = "alignment.written", "alignment.source"
            plot.heatmap(weights, maps.written or [], maps.keys, title=title, axes=axes)
        elif self.tab == "picture" and self._picture:
            maps = self._of(self.start.get("kind", self.kinds[-1]))
            if maps.kind == "decoder":
                raise InputError('The decoder does not attend to the picture; choose the kind "cross" or "encoder"')
            if layer is None and head < 0 and self._rolls_out(maps):
                weights, title = self.rollout(maps.kind), words["picture.rollout"]
            else:
                weights, title = self.view("picture", kind=maps.kind, layer=layer)._chosen(plot, None, head)
            row = weights[self.start.get("query", self._objects()[0][0] if maps.kind == "cross" else 0)]
            grid = self._picture.rows, self._picture.columns
            plot.overlay(self._picture.image, row[-grid[0] * grid[1] :].reshape(grid), title)
        elif self.tab == "layers" and self._lens.names_outputs:
            trace_plots.predictions(plot, self._layers_section(), self.start)
        elif self.tab == "effects":
            trace_plots.effects(plot, self._effects_section(), self.start)
        elif self.tab in ("neurons", "experts"):
            side = self._side_of(self.start.get("kind", self.kinds[-1]))
            found = self._parts.activations(side) if self.tab == "neurons" else self._parts.routing(side)
            trace_plots.feed_forward(plot, found, self._sides[side].tokens, self.start)
        else:
            super().draw(plot)

    def __repr__(self) -> str:
        return f"<mirada.Trace of {self.title}: {len(self.tokens):,} tokens; kinds {', '.join(self.kinds)}>"

    def _objects(self) -> list[tuple[int, Label]]:
        """Each of a detector's queries with its likeliest object, surest first."""
        found = (next(each for each in best if each.label != NO_OBJECT) for best in self.predictions(top=2))
        return sorted(enumerate(found), key=lambda pair: -pair[1].score)

    def _picture_section(self) -> dict[str, Any]:
        assert self._picture
        maps = self._of(None)
        return self._picture.section() | {
            "rollout": packed(self.rollout(maps.kind), 16) if self._rolls_out(maps) else None,
            "objects": self._objects() if self._lens.predicts == "objects" else [],
        }

    def _positions_section(self) -> tuple[list[int], dict[str, Any]]:
        side, lens = self._output_side, self._lens
        places = trace_sections.shown_places(side, self.start.get("place"))
        if lens.predicts == "objects":
            places = [query for query, _ in self._objects()[: trace_sections.POSITIONS]]
        tokens = [""] if lens.pools else [side.tokens[place] for place in places]
        section = {"predicts": lens.predicts, "length": len(side.tokens), "tokens": tokens}
        return places, section | {"places": None if lens.pools else places}

    def _layers_section(self) -> dict[str, Any]:
        places, section = self._positions_section()
        if self._intact is not None:
            section["change"] = {"tokens": self._output_side.tokens, "shares": self.change.tolist()}
        if not self._lens.names_outputs:
            return section | {"cells": None}
        states = self._output.outputs | {self._output.depth - 1: self._output.last}
        return section | trace_sections.predictions(self._lens, states, self._intact, places, self._watched)

    def _effects_section(self) -> dict[str, Any]:
        places, section = self._positions_section()
        places = self._read_places(places)
        answers = self._likeliest(places) if self._watched is None else [self._watched] * len(places)
        kinds = {
            kind: "cross_attention" if kind == "cross" else "attention" for kind in self.kinds if kind != "encoder"
        }
        tables = trace_sections.effect_tables(self._lens, self._parts, places, answers, kinds)
        return section | {"answers": self._lens.names(answers), "kinds": tables}
