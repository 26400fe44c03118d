"""A job is what one caller waits for. The scheduler runs the jobs of all callers together."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable

import numpy as np
from torch import nn

from mirada.backends.cpu import CpuBackend
from mirada.decoding import Request
from mirada.engine.context import RequestContext, current_context
from mirada.engine.hook_speculation import HookedRunner
from mirada.engine.hooks import active_hooks
from mirada.engine.runner import EncoderInput, ModelRunner


class Cancelled(Exception):
    """The job was dropped, because its caller has left."""


class Job:
    def __init__(self, runner: ModelRunner) -> None:
        runner.weights.check_not_in_hook()
        runner.weights.notice_edits()
        self.context, self.hooks = current_context.get() or RequestContext(), active_hooks(runner.weights)
        # A job with hooks needs passes of its own. So does a call from Python on PyTorch, whose last bits would
        # otherwise depend on what other threads happen to run.
        on_kernels = isinstance(runner.weights.backend, CpuBackend)
        self.alone = bool(self.hooks) or not (on_kernels or current_context.get())
        self.version = runner.weights.version
        self.paused = self.cancelled = self.done = False
        self.error: BaseException | None = None

    @property
    def kind(self) -> Hashable:
        """Jobs of one kind can share a pass."""
        return self if self.alone else None


class Encoding(Job):
    def __init__(self, runner: ModelRunner, inputs: list[EncoderInput], head: nn.Module | None) -> None:
        super().__init__(runner)
        self.inputs, self.head, self.rows = inputs, head, sum(each.rows for each in inputs)
        self.results: list[np.ndarray] = []

    @property
    def kind(self) -> Hashable:
        first = self.inputs[0]
        return super().kind, self.head, first.output_rows is None, len(first.inputs), len(first.source)


class Generating(Job):
    """`listener` is called after each step that may have added text."""

    def __init__(
        self, runner: ModelRunner, requests: Iterable[Request], listener: Callable[[], object] | None = None
    ) -> None:
        super().__init__(runner)
        self.waiting, self.running, self.listener = deque(requests), list[Request](), listener
        self.steps = 0
        self.hooked_runner = HookedRunner(runner, self.hooks) if self.hooks else None

    @property
    def rows(self) -> int:
        return sum(request.width for request in self.running)
