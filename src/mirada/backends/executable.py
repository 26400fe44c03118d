"""A graph, ready to run. A hook, or a call with no kernel, ends one of the backend's segments and starts the next."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mirada.backends.batch import Batch
from mirada.compiler.graph import Node

IN_PYTHON = ("hook", "call", "item")

Values = dict[Node, Any]  # arrays or tensors, [row, width] or ids [row]
HookFunctions = Mapping[str, Callable[[Tensor], Tensor]]  # by hook point; each takes the rows of one sequence
NO_HOOKS: HookFunctions = {}
Segment = Callable[[Batch, list[Any]], Sequence[Any]]


class Backend(Protocol):
    def segment(self, nodes: list[Node], inputs: list[Node], outputs: list[Node], cached: bool, draft: bool) -> Segment:
        """A function from a batch and the values of `inputs` to those of `outputs`."""

    def tensor(self, value: Any) -> Tensor: ...
    def in_python(self) -> Any:
        """A context for PyTorch's calls."""


class Step(NamedTuple):
    node: Node | None  # one that runs in Python, or else:
    segment: Segment | None
    inputs: list[Node]
    outputs: list[Node]
    last_uses: list[Node]


class Executable:
    def __init__(self, backend: Backend, nodes: list[Node], output: Node | None, cached: bool, draft: bool) -> None:
        self._backend, self._output = backend, output
        self._inputs = {node: node.arguments["number"] for node in nodes if node.op == "input"}
        groups = [
            part
            for in_python, some in itertools.groupby((n for n in nodes if n.op != "input"), lambda n: n.op in IN_PYTHON)
            for part in ([[node] for node in some] if in_python else [list(some)])
        ]
        self.steps: list[Step] = []
        needed_later = {output}
        for group in reversed(groups):
            made = set(group)
            inputs = list(dict.fromkeys(each for node in group for each in node.inputs if each not in made))
            outputs, last_uses = [n for n in group if n in needed_later], [n for n in inputs if n not in needed_later]
            needed_later.update(inputs)
            self.steps.insert(0, Step(group[0] if group[0].op in IN_PYTHON else None, None, inputs, outputs, last_uses))
        for number, (step, group) in enumerate(
            zip(self.steps, groups, strict=True)
        ):  # in order, as weights may be packed
            if step.node is None:
                segment = backend.segment(group, step.inputs, step.outputs, cached, draft)
                self.steps[number] = step._replace(segment=segment)

    def run(self, batch: Batch, inputs: Sequence[np.ndarray], hooks: HookFunctions) -> Any:
        values = self.start(inputs)
        for step in self.steps:
            self.advance(step, values, batch, hooks)
        return self.result(values)

    def start(self, inputs: Sequence[np.ndarray]) -> Values:
        return {node: inputs[number] for node, number in self._inputs.items()}

    def advance(self, step: Step, values: Values, batch: Batch, hooks: HookFunctions) -> None:
        if step.segment:
            values.update(zip(step.outputs, step.segment(batch, [values[n] for n in step.inputs]), strict=True))
        elif step.node:
            with self._backend.in_python():
                values[step.node] = self._in_python(step.node, values, batch, hooks)
        for node in step.last_uses:
            del values[node]

    def result(self, values: Values) -> Any:
        output = values[self._output] if self._output else None
        if not isinstance(output, Tensor):
            return output
        # A GPU copies several times as fast into pinned memory, which PyTorch also reuses.
        return torch.empty(output.shape, pin_memory=output.is_cuda).copy_(output).numpy()

    def _in_python(self, node: Node, values: Values, batch: Batch, hooks: HookFunctions) -> Any:
        arguments = node.arguments
        if node.op == "item":
            return values[arguments["x"]][arguments["index"]]
        operands = [self._backend.tensor(values[each]) for each in node.inputs]
        if node.op == "hook":
            function = hooks.get(arguments["point"], lambda x: x)
            return _by_sequence(lambda x: [function(x)], operands, batch)[0]
        if not arguments["foreign"]:
            return arguments["function"](*operands)
        with ExitStack() as stack:
            for point, module in arguments.get("hooked", {}).items():
                if point in hooks:
                    stack.enter_context(module.register_forward_hook(_as_forward_hook(hooks[point])))
            return _by_sequence(arguments["function"], operands, batch)


def _by_sequence(function: Callable[..., list[Tensor]], operands: list[Tensor], batch: Batch) -> list[Tensor]:
    """A user's code sees one sequence at a time, so its result can't depend on the others in the batch."""
    if len(batch.lengths) == 1:
        return function(*operands)
    results = [function(*own) for own in zip(*(x.split(batch.lengths) for x in operands), strict=True)]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _as_forward_hook(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda module, inputs, output: function(output.flatten(0, -2)).view(output.shape)
