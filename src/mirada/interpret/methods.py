"""The methods of `Model` that look inside it. Each imports its own module, so that a plain task starts without them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from mirada.engine import hooks
from mirada.errors import InputError
from mirada.tasks import classify
from mirada.tasks.loaded import LoadedModel
from mirada.tasks.prompts import check_kinds
from mirada.tasks.routing import Defaults, Named, Work

if TYPE_CHECKING:
    from mirada.interpret.attribution import Attribution
    from mirada.interpret.explanation import Explanation
    from mirada.interpret.interventions import Direction
    from mirada.interpret.patching import Patching
    from mirada.interpret.trace import Trace
    from mirada.views.diagram_view import Diagram
    from mirada.views.positions_view import Positions

INTERVENTIONS = ("off", "ablation", "reference", "steer")  # options of generation that are hooks


class Interpretable:
    _models: Named | Defaults

    def trace(
        self,
        text: Any,
        target: Any = None,
        *,
        layers: Any = None,
        off: Any = None,
        ablation: str = "zero",
        reference: Any = None,
    ) -> "Trace":
        """The attention, queries, keys, values and hidden states of one text, pair, conversation or picture.

        An encoder-decoder writes its own `target` unless given one. `layers` are those to keep, and `off` lists the
        heads to switch off, each as (layer, head), or for an encoder-decoder as (kind, layer, head); see `off`.
        """
        from mirada.interpret.tracing import trace

        return trace(self._models.for_input(text), text, target, layers, off, ablation, reference)

    def attribute(
        self,
        text: Any,
        target: Any = None,
        *,
        method: str | None = None,
        baseline: Any = None,
        steps: int = 32,
        labels: Any = None,
        hypothesis: str | None = None,
    ) -> "Attribution":
        """How much each token, or each patch of a picture, counted towards `target`: by default, the model's output.

        `method` is "occlusion", or "integrated_gradients" in `steps`. `baseline` is a token to use in place of zeros.
        """
        from mirada.interpret.attributing import attribute

        check_kinds(hypothesis=hypothesis)
        classify.check_hypothesis(hypothesis, labels)

        def work(model: LoadedModel, _: Any, language: str | None) -> Any:
            form = classify.hypothesis_for(language, hypothesis)
            return [attribute(model, text, target, method, baseline, steps, labels, form)]

        if labels is not None:
            return self._models.run("zero_shot", [text], work)[0]
        return work(self._models.for_input(text), None, None)[0]

    def patch(
        self,
        clean: Any,
        corrupt: Any,
        answer: Any = None,
        against: Any = None,
        *,
        at: str = "heads",
        kind: str | None = None,
        position: int | None = None,
        target: Any = None,
    ) -> "Patching":
        """The share of the logit difference, `answer` less `against`, that each clean activation restores.

        `at` is "heads", "attention", "feed_forward" or "residual". The two inputs must be equally long.
        """
        from mirada.interpret.patching import patch

        return patch(self._models.for_input(clean), clean, corrupt, answer, against, at, kind, position, target)

    def direction(self, towards: Any, away: Any, *, layer: int | None = None) -> "Direction":
        """The mean residual stream of some texts less that of others, after `layer`: by default, the middle one."""
        from mirada.interpret.interventions import direction

        return direction(self._loaded, towards, away, layer)

    def steer(self, direction: "Direction") -> AbstractContextManager[None]:
        """Inside a `with` block, add this to each token's residual stream. Generation also takes it as `steer=`."""
        from mirada.interpret.interventions import intervening

        return intervening(self._loaded, steer=direction)

    def off(self, heads: Any, *, ablation: str = "zero", reference: Any = None) -> AbstractContextManager[None]:
        """Inside a `with` block, replace these heads' output. Generation also takes them as `off=`.

        The `ablation` "mean" uses their mean output on the inputs in `reference`, or on a sample of English prose.
        """
        from mirada.interpret.interventions import intervening

        return intervening(self._loaded, heads, ablation, reference)

    def hook(self, name: str, function: Callable[[torch.Tensor], Any]) -> AbstractContextManager[None]:
        """Inside a `with` block, call `function` on the output [token, width] of the module with this path.

        It returns a replacement, or None. The paths are those of `network.named_modules()`.
        """
        if not callable(function):
            raise InputError(f"A hook is a function of one tensor, not {repr(function)[:60]}")
        hooks.check_path(self._loaded.network, name)
        return hooks.hooked(self._loaded.weights, {name: function})

    def explain(self, prompt: Any, *, compare: Any = True, top: int = 10, **options: Any) -> "Explanation":
        """What `generate` does at each step, with the `top` candidates; 40 steps unless the options give a length.

        `compare` adds the other two of greedy decoding, beams and sampling, or a run for each of a list of options.
        """
        from mirada.interpret.explain import explain

        work = intervened(lambda model, *_: [explain(model, prompt, options, compare, top)], options)
        return self._models.run("generate", [prompt], work)[0]

    def positions(self, n: int | None = None, *, dimensions: Any = None) -> "Positions":
        """A view of how the model tells its first n positions apart, with curves for some `dimensions`."""
        from mirada.interpret.parts import positions

        return positions(self._loaded, n, dimensions)

    def diagram(self) -> "Diagram":
        """A view of the model's blocks and their sizes. It prints as text, too."""
        from mirada.interpret.parts import diagram

        return diagram(self._loaded)

    @property
    def _loaded(self) -> LoadedModel:
        return self._models.main


def intervened(work: Work, options: dict[str, Any]) -> Work:
    """The same work under the hooks that `options` ask for, which are taken out of them."""
    if not (asked := {name: options.pop(name) for name in INTERVENTIONS if name in options}):
        return work
    from mirada.interpret.interventions import intervening

    def hooked(model: LoadedModel, inputs: list[Any], language: str | None) -> Any:
        with intervening(model, **asked):
            return work(model, inputs, language)

    return hooked
