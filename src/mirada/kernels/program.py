"""A table of instructions, whose addresses and row counts are filled in for each batch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from mirada.kernels import read_ahead
from mirada.kernels.kernel import HEADER, INSTRUCTION_WORDS, Kernel
from mirada.kernels.memory import address
from mirada.kernels.target import LANES
from mirada.kernels.thread_pool import ThreadPool, thread_pool


@dataclass
class Call:
    """One run of a program."""

    inputs: Sequence[np.ndarray]
    batch: Any = None  # whatever else the variables are computed from
    results: dict["Variable", Any] = field(default_factory=dict)  # also keeps arrays alive while kernels read them


@dataclass(frozen=True, eq=False)
class Variable:
    """An argument that differs from batch to batch: a number, or an array, which is passed as its address."""

    compute: Callable[[Call], Any]
    follows_cache: bool = False  # it changes only when the cache moves, so most runs can skip it

    def __call__(self, call: Call) -> Any:
        if (result := call.results.get(self)) is None:
            result = call.results[self] = self.compute(call)
        return result


@dataclass(eq=False)
class Buffer:
    """An activation [rows, width]. Unless it has a `home`, it lives in the workspace."""

    rows: Variable
    width: int
    home: Variable | None = None


@dataclass
class Instruction:
    kernel: Kernel
    arguments: dict[str, Any]  # the header's and the kernel's: numbers, Variables, Buffers, or None for no address
    phase: int
    panels: Tensor | None = None  # of the weights that it reads, one for each of its parts


class Program:
    def __init__(self, instructions: list[Instruction], outputs: list[Buffer], scratch_bytes: int) -> None:
        self._instructions = instructions  # they own the weights that the table points to
        self._scratch_bytes = scratch_bytes
        for output in outputs:
            output.home = output.home or _fresh_array(output)
        self._outputs = [output.home for output in outputs if output.home]
        starts, self._floats_per_row = _share_workspace(instructions)
        self._starts = np.array(list(starts.values()), np.int64)
        self._row_counts = {buffer.rows for buffer in starts}

        self._table = np.zeros((len(instructions), INSTRUCTION_WORDS), np.int64)
        blanks: dict[int, Hashable] = {}  # a place in the table -> what goes there
        for number, instruction in enumerate(instructions):
            ends_phase = number + 1 == len(instructions) or instructions[number + 1].phase != instruction.phase
            header = {"code": instruction.kernel.code, "ends_phase": ends_phase, "read_ahead": 0}
            arguments = header | instruction.arguments
            for place, (name, kind, *_) in enumerate(HEADER.descr + instruction.kernel.arguments.descr):
                value = arguments[name]
                if isinstance(value, Variable | Buffer):
                    blanks[number * INSTRUCTION_WORDS + place] = getattr(value, "home", None) or value
                else:
                    self._table[number].view(kind)[place] = word(value)
        variables = list(dict.fromkeys(blank for blank in blanks.values() if isinstance(blank, Variable)))
        self._quick = [variable for variable in variables if not variable.follows_cache]
        self._slow = [variable for variable in variables if variable.follows_cache]
        numbers = {blank: number for number, blank in enumerate([*self._quick, *self._slow, *starts])}
        self._words = np.zeros(len(numbers), np.int64)  # the present value of each
        self._places = np.array(list(blanks), np.int64)
        self._fillers = np.array([numbers[blank] for blank in blanks.values()], np.int64)
        self._cache_version: object = object()
        self._layout: object = None
        self._read_ahead = np.empty((0, 0))

    def run(
        self, threads: ThreadPool, inputs: Sequence[np.ndarray] = (), batch: Any = None, cache_version: object = None
    ) -> list[np.ndarray]:
        call = Call(inputs, batch)
        words = [word(variable(call)) for variable in self._quick]
        row_bytes = 4 * max([rows(call) for rows in self._row_counts], default=0)
        with threads.lock:
            workspace = threads.workspace(self._floats_per_row * row_bytes)
            if self._read_ahead.shape[1] != threads.count:
                self._plan_read_ahead(threads.count)
            if self._cache_version != cache_version:
                words += [word(variable(call)) for variable in self._slow]
            if self._layout != (workspace, row_bytes):
                self._words[len(self._words) - len(self._starts) :] = workspace + self._starts * row_bytes
            self._words[: len(words)] = words
            self._cache_version, self._layout = cache_version, (workspace, row_bytes)
            self._table.put(self._places, self._words.take(self._fillers))
            threads.run(self._table, self._scratch_bytes)
        return [output(call) for output in self._outputs]

    def _plan_read_ahead(self, threads: int) -> None:
        phases: dict[int, list[Tensor]] = {}
        for each in self._instructions:
            if each.panels is not None:
                phases.setdefault(each.phase, []).append(each.panels)
        self._read_ahead = read_ahead.plan(list(phases.values()), threads) if phases else np.empty((0, threads))
        planned = dict(zip(phases, map(address, self._read_ahead), strict=True))
        column = (HEADER.names or ()).index("read_ahead")
        self._table[:, column] = [planned.get(each.phase, 0) for each in self._instructions]


def run_once(kernel: Kernel, threads: int, scratch_bytes: int = 0, **arguments: Any) -> None:
    instruction = Instruction(kernel, {"block": 1, "parts": 1, **arguments}, phase=0)
    Program([instruction], [], scratch_bytes).run(thread_pool(threads))


def word(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, np.ndarray):
        return address(value)
    return value.data_ptr() if hasattr(value, "data_ptr") else value or 0


def _fresh_array(buffer: Buffer) -> Variable:
    return Variable(lambda call: np.empty((buffer.rows(call), buffer.width), np.float32))


def _share_workspace(instructions: list[Instruction]) -> tuple[dict[Buffer, int], int]:
    """Where each buffer starts, and the size of all, in floats per row. A dead buffer's place is used again."""
    lives: dict[Buffer, list[int]] = {}
    for instruction in instructions:
        for value in instruction.arguments.values():
            if isinstance(value, Buffer) and value.home is None:
                lives.setdefault(value, [instruction.phase] * 2)[1] = instruction.phase
    starts: dict[Buffer, int] = {}
    tenants: dict[int, Buffer] = {}
    size = 0
    for buffer, (born, _) in lives.items():
        vacant = (start for start, old in tenants.items() if old.width == buffer.width and lives[old][1] < born)
        starts[buffer] = start = next(vacant, size)
        tenants[start] = buffer
        size = max(size, start + buffer.width + -buffer.width % LANES)
    return starts, size
