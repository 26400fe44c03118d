"""How threads share a program, in native code.

A program runs in phases, and a phase's tasks are dealt out in runs, one for each thread. A thread that finishes its
own run takes from the others', and whoever finishes the phase's last task opens the next phase. Nobody waits for a
thread that has not taken a task, so one that the system has put to sleep costs little.
"""

from typing import Any

from mirada.kernels.jit import inlined, subroutine
from mirada.kernels.kernel import HEADER, HEADER_BYTES, INSTRUCTION_WORDS
from mirada.kernels.memory import (
    CACHE_LINE,
    Pointer,
    atomic_add,
    atomic_read,
    atomic_write,
    call_address,
    integers,
    prefetch,
    record_at,
)
from mirada.kernels.target import PLANES

# The board is the words that threads share. Those that change often have a cache line each.
LINE = 16
THREADS, YIELD, SCRATCH, SCRATCH_BYTES, END, RUNNING, CLOSING = range(7)
PHASE, UNFINISHED = LINE, LINE + 1  # the phase's first instruction; its tasks that are not yet reported done
RUNS = 2 * LINE  # a line for each thread, holding (the end of its run << 32) + its next task

INSTRUCTION_BYTES = 8 * INSTRUCTION_WORDS
READ_AT_ONCE = 2 * CACHE_LINE  # of each plane, between two looks for work
SPINS_BEFORE_YIELDING = 2000
YIELDS_BEFORE_SLEEPING = 2000  # about a millisecond: longer than Python takes between two decoding steps


def work(address: int, thread: int, program: int) -> None:
    """Thread 0 starts `program` and returns when it has ended. The others return after idling for a while."""
    board = integers(address)
    if thread == 0:
        atomic_write(board + RUNNING, 1)
        _open_phase(board, program)
    done, idle, ahead, ahead_end, plane = 0, 0, 0, 0, 0
    while True:
        task = _claim(board, thread)
        if task >= 0:  # the phase can't change until this is reported, so it is safe to read
            if record_at(board[PHASE], HEADER).read_ahead:
                ahead, ahead_end, plane = _to_read_ahead(board[PHASE], thread)
            _run(board[PHASE], task, board[SCRATCH] + thread * board[SCRATCH_BYTES])
            done, idle = done + 1, 0
        elif done:
            if atomic_add(board + UNFINISHED, -done) == done:
                _open_phase(board, _measure(board[PHASE])[1])
            done = 0
        elif ahead < ahead_end and (thread or atomic_read(board + RUNNING)):
            for line in range(ahead, ahead + READ_AT_ONCE, CACHE_LINE):
                for number in range(PLANES):
                    prefetch(integers(line + number * plane))
            ahead += READ_AT_ONCE
        else:
            idle += 1
            tired = thread == 0 or idle > SPINS_BEFORE_YIELDING + YIELDS_BEFORE_SLEEPING or atomic_read(board + CLOSING)
            if tired and not atomic_read(board + RUNNING):
                return
            if idle > SPINS_BEFORE_YIELDING:
                call_address(board[YIELD], ())


@inlined
def _claim(board: Pointer, thread: int) -> int:
    threads = board[THREADS]
    for other in range(thread, thread + threads):
        run = board + (RUNS + (other - threads if other >= threads else other) * LINE)
        state = atomic_read(run)
        if state & 0xFFFFFFFF < state >> 32:
            state = atomic_add(run, 1)
            if state & 0xFFFFFFFF < state >> 32:
                return state & 0xFFFFFFFF
    return -1


@inlined
def _to_read_ahead(instruction: int, thread: int) -> tuple[int, int, int]:
    own = integers(record_at(instruction, HEADER).read_ahead) + 3 * thread
    return own[0], own[1], own[2]


@inlined
def _blocks(header: Any) -> int:
    return (header.rows + header.block - 1) // header.block


@inlined
def _run(instruction: int, task: int, scratch: int) -> None:
    """Instructions over the same rows are numbered together, block by block, so that a thread keeps to its rows."""
    parts, following = _over_same_rows(instruction)
    header = record_at(instruction, HEADER)
    while task >= _blocks(header) * parts:
        task -= _blocks(header) * parts
        instruction, header = following, record_at(following, HEADER)
        parts, following = _over_same_rows(instruction)
    block, part = divmod(task, parts)
    while part >= header.parts:
        part, instruction = part - header.parts, instruction + INSTRUCTION_BYTES
        header = record_at(instruction, HEADER)
    first, last = header.rows * block // _blocks(header), header.rows * (block + 1) // _blocks(header)
    call_address(header.code, (instruction + HEADER_BYTES, first, last, part, scratch))


@inlined
def _over_same_rows(instruction: int) -> tuple[int, int]:
    """The parts of this instruction and of those after it that are cut into the same blocks, and where they end."""
    first = header = record_at(instruction, HEADER)
    parts = 0
    while header.rows == first.rows and header.block == first.block:
        parts, instruction = parts + header.parts, instruction + INSTRUCTION_BYTES
        if header.ends_phase:
            break
        header = record_at(instruction, HEADER)
    return parts, instruction


@subroutine
def _measure(instruction: int) -> tuple[int, int]:
    """The number of tasks in the phase that starts here, and where the next one starts."""
    tasks = 0
    while True:
        header = record_at(instruction, HEADER)
        tasks += _blocks(header) * header.parts
        instruction += INSTRUCTION_BYTES
        if header.ends_phase:
            return tasks, instruction


@subroutine
def _open_phase(board: Pointer, instruction: int) -> None:
    while instruction < board[END]:
        tasks, following = _measure(instruction)
        if tasks:
            board[PHASE], board[UNFINISHED] = instruction, tasks
            threads = board[THREADS]
            for thread in range(threads):
                first, end = tasks * thread // threads, tasks * (thread + 1) // threads
                if first < end:  # an empty run isn't written: the phase may be over by the time it would be
                    atomic_write(board + (RUNS + thread * LINE), (end << 32) + first)
            return
        instruction = following
    atomic_write(board + RUNNING, 0)
