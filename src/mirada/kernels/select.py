"""Choosing from a row of scores in a few passes over it, without sorting the vocabulary."""

import math
from functools import cache

import numpy as np

from mirada.kernels.functions import exp
from mirada.kernels.jit import compiled, inlined
from mirada.kernels.kernel import Kernel
from mirada.kernels.memory import Pointer, address, doubles, fields, floats, integers, record_at
from mirada.kernels.program import Instruction, Program, Variable
from mirada.kernels.target import LANES
from mirada.kernels.thread_pool import thread_pool
from mirada.kernels.vectors import Vector, if_less, lane_numbers, largest, load, maximum, splat, store, total

GOLDEN, SCRAMBLE_1, SCRAMBLE_2 = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


SUMMING = fields("x width y")
RUN = 2 * LANES  # scores that are passed over together if none is high enough
NO_OFFSET = np.zeros(1)


def log_sum_exp(scores: np.ndarray) -> float:
    """What to subtract from scores to get log-probabilities. Not finite if a score is NaN or +inf."""
    return log_sum_exps(scores[None], 1).item()


def log_sum_exps(rows: np.ndarray, threads: int) -> np.ndarray:
    rows, out = np.ascontiguousarray(rows, np.float32), np.empty(len(rows))
    if len(rows) == 1:  # not worth handing over to other threads
        out[0] = compiled(_log_sum_exp, "float64(int64, int64)").ctypes(address(rows), rows.size)
    else:
        _summing(threads).run(thread_pool(threads), (rows, out))
    return out


@cache
def _summing(threads: int) -> Program:
    """One for each thread pool, whose lock guards it."""
    sizes = {
        "rows": Variable(lambda call: len(call.inputs[0])),
        "width": Variable(lambda call: call.inputs[0].shape[1]),
    }
    arrays = {"x": Variable(lambda call: call.inputs[0]), "y": Variable(lambda call: call.inputs[1])}
    return Program([Instruction(SUM, {"block": 1, "parts": 1, **sizes, **arrays}, phase=0)], [], 0)


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest scores above -inf, highest first. The earlier place wins a tie."""
    return best_of_rows(scores[None], NO_OFFSET, count)[0]


def best_of_rows(rows: np.ndarray, offsets: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """As `best`, for the rows laid end to end, each with its offset added. Returns the sums too."""
    rows, offsets = np.ascontiguousarray(rows, np.float32), np.ascontiguousarray(offsets, np.float64)
    assert offsets.shape == rows.shape[:1]
    out = np.empty((2, max(count, 1)), np.int64)
    kernel = compiled(_best, "int64(int64, int64, int64, int64, int64, int64)").ctypes
    found = min(count, kernel(address(rows), *rows.shape, address(offsets), address(out), out.shape[1]))
    return out[0, :found], out[1, :found].view(np.float64)


def weights(scores: np.ndarray, temperature: float) -> np.ndarray:
    """exp((score - the highest) / temperature), and 0 for a score of -inf."""
    scores, out = np.ascontiguousarray(scores, np.float32), np.empty(len(scores), np.float32)
    coldness = min(max(1 / temperature, 1e-30), 1e30)
    compiled(_weights, "void(int64, int64, int64, float64)").ctypes(
        address(scores), len(scores), address(out), coldness
    )
    return out


def nucleus_floor(weights: np.ndarray, share: float) -> float:
    """The highest weight such that it and all above it make up `share` of the total. The largest weight must be 1."""
    weights = np.ascontiguousarray(weights, np.float32)
    kernel = compiled(_nucleus_floor, "float64(int64, int64, float64)").ctypes
    return float(kernel(address(weights), len(weights), share))


def noise(tokens: np.ndarray, seed: int, sample: int, position: int) -> np.ndarray:
    """An exponentially distributed number for each token, which depends on these four values and on nothing else."""
    tokens, uniform = np.ascontiguousarray(tokens, np.int64), np.empty(len(tokens))
    kernel = compiled(_uniform, "void(int64, int64, int64, uint64, uint64, uint64)").ctypes
    kernel(address(tokens), len(tokens), address(uniform), seed % 2**64, sample, position)
    return -np.log(uniform)


@inlined
def _load_scores(scores: Pointer, left: int) -> Vector:
    return if_less(lane_numbers(), left, load(scores, left), -np.inf)


@inlined
def _highest(scores: Pointer, count: int) -> float:
    whole, peaks = count & -LANES, splat(-np.inf)
    for i in range(0, whole, LANES):
        peaks = maximum(load(scores + i, LANES), peaks)
    return largest(peaks if whole == count else maximum(_load_scores(scores + whole, count - whole), peaks))


def _log_sum_exp(start: int, count: int) -> float:
    return _row_sum(floats(start), count)


def _sum_rows(arguments: int, row: int, _: int, __: int, scratch: int) -> None:
    op = record_at(arguments, SUMMING)
    doubles(op.y)[row] = _row_sum(floats(op.x) + row * op.width, op.width)


@inlined
def _row_sum(scores: Pointer, count: int) -> float:
    peak, whole = _highest(scores, count), count & -LANES
    weight_sum = np.float64(total(exp(_load_scores(scores + whole, count - whole) - peak)))
    for start in range(0, whole, 1024):  # short float32 sums, so that small weights aren't rounded away
        sums = splat(0.0)
        for i in range(start, min(start + 1024, whole), LANES):
            sums = sums + exp(load(scores + i, LANES) - peak)
        weight_sum += total(sums)
    return peak + math.log(weight_sum)


def _weights(start: int, count: int, out: int, coldness: float) -> None:
    scores = floats(start)
    peak = max(_highest(scores, count), -3e38)
    for i in range(0, count, LANES):
        store(floats(out) + i, exp((load(scores + i, count - i) - peak) * coldness), count - i)


def _best(first: int, rows: int, count: int, offsets: int, out: int, wanted: int) -> int:
    places, sums = integers(out), doubles(out) + wanted
    found, bar = 0, sums + (wanted - 1)  # what a newcomer must beat
    bar[0] = -np.inf
    for row in range(rows):
        scores, offset = floats(first) + row * count, doubles(offsets)[row]
        for start in range(0, count, RUN):
            if start + RUN <= count and _highest(scores + start, RUN) + offset <= bar[0]:
                continue
            for i in range(start, min(start + RUN, count)):
                score = scores[i] + offset
                if score > bar[0]:
                    found = min(found + 1, wanted)
                    rank = found - 1
                    while rank and sums[rank - 1] < score:
                        places[rank], sums[rank] = places[rank - 1], sums[rank - 1]
                        rank -= 1
                    places[rank], sums[rank] = row * count + i, score
    return found


@inlined
def _weight_from(weights: Pointer, count: int, floor: float) -> float:
    weight_sum = 0.0
    for start in range(0, count, 1024):
        sums = splat(0.0)
        for i in range(start, min(start + 1024, count), LANES):
            loaded = load(weights + i, count - i)
            sums = sums + if_less(loaded, floor, 0.0, loaded)
        weight_sum += total(sums)
    return weight_sum


def _nucleus_floor(start: int, count: int, share: float) -> float:
    """Bisection on a logarithmic scale, until no float32 lies between the bounds."""
    weights = floats(start)
    needed = share * _weight_from(weights, count, 0.0)
    enough, too_high = np.float32(1e-30), np.float32(1.0000001)
    while True:
        middle = np.float32(math.sqrt(np.float64(enough) * np.float64(too_high)))
        if not enough < middle < too_high:
            return float(enough)
        if _weight_from(weights, count, float(middle)) >= needed:
            enough = middle
        else:
            too_high = middle


@inlined
def _scramble(state: np.uint64, value: np.uint64) -> np.uint64:
    """The SplitMix64 generator's output number `value` from `state`."""
    bits = state + (value + np.uint64(1)) * GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * SCRAMBLE_1
    bits = (bits ^ (bits >> np.uint64(27))) * SCRAMBLE_2
    return bits ^ (bits >> np.uint64(31))


def _uniform(tokens: int, count: int, out: int, seed: np.uint64, sample: np.uint64, position: np.uint64) -> None:
    state = _scramble(_scramble(_scramble(np.uint64(0), seed), sample), position)
    for i in range(count):
        bits = _scramble(state, np.uint64(integers(tokens)[i]))
        doubles(out)[i] = (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52  # never 0 or 1


SUM = Kernel(_sum_rows, SUMMING)
