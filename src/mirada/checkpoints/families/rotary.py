"""The ways in which checkpoints stretch rotary positions over a longer context than they were first trained on."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mirada import nn
from mirada.checkpoints.config import LARGEST, SMALLEST, Config

# Each takes the settings, the plain frequencies and the context, and gives frequencies, magnitude and context.
Stretched = tuple[Tensor, float, int]
ORIGINAL = "original_max_position_embeddings"


def read_rotary(config: Config, head_size: int, context: int) -> tuple[nn.RotaryPositions, int]:
    """The positions, and the context that they are good for."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    inherited = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = Config({**inherited, "rope_type": section.get("type"), **section.values})
    rope.values[ORIGINAL] = config.get(ORIGINAL, rope.get(ORIGINAL, context))
    rope.values["rope_theta"] = rope.number("rope_theta", 10_000.0, positive=True)
    rope.only(partial_rotary_factor=1.0)
    config.only(rope_interleaved=False)
    stretch = STRETCHES[rope.choice("rope_type", "default", STRETCHES)]
    frequencies, magnitude, context = stretch(rope, nn.rotary_frequencies(head_size, rope.get("rope_theta")), context)
    return nn.RotaryPositions(head_size, frequencies=frequencies, magnitude=magnitude), context


def _unchanged(rope: Config, frequencies: Tensor, context: int) -> Stretched:
    return frequencies, 1.0, context


def _linear(rope: Config, frequencies: Tensor, context: int) -> Stretched:
    return frequencies / rope.number("factor", positive=True), 1.0, context


def _llama3(rope: Config, frequencies: Tensor, context: int) -> Stretched:
    """Pairs that turned often in the original context keep their speed, and those that hardly turned are slowed."""
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many <= few:
        raise rope.wrong("high_freq_factor", "above low_freq_factor")
    turns = rope.size(ORIGINAL) * frequencies / (2 * math.pi)
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return torch.lerp(frequencies / rope.number("factor", positive=True), frequencies, kept), 1.0, context


def _yarn(rope: Config, frequencies: Tensor, context: int) -> Stretched:
    """Like llama3, but the blend runs evenly over the pairs, and attention is sharpened (Peng et al. 2023)."""
    original, pairs = rope.size(ORIGINAL), len(frequencies)
    factor = rope.number("factor", context / original, positive=True)
    if rope.get("rope_theta") <= 1:
        raise rope.wrong("rope_theta", "above 1")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), rope.get("rope_theta"))

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.number("beta_fast", 0) or 32), pair_that_turns(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs, device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    magnitude = sharpening(above) / sharpening(below) if above and below else sharpening(1)
    context = max(context, int(factor * original))
    return torch.lerp(frequencies, frequencies / factor, slowed), rope.number("attention_factor", magnitude), context


def _longrope(rope: Config, frequencies: Tensor, context: int) -> Stretched:
    original, divisors = rope.size(ORIGINAL, least=2), rope.listed("short_factor")
    if len(divisors) != len(frequencies) or not all(
        type(x) in (int, float) and SMALLEST <= x <= LARGEST for x in divisors
    ):
        raise rope.wrong("short_factor", f"a list of {len(frequencies)} numbers above 0")
    magnitude = math.sqrt(1 + math.log(max(rope.number("factor", context / original), 1), original))
    return frequencies / torch.tensor(divisors, device="cpu"), rope.number("attention_factor", magnitude), original


# Past the original context, dynamic and longrope change the frequencies of tokens that are already cached, so a text's
# result would depend on how it was fed. Their context ends where that would start.
STRETCHES: dict[str, Callable[[Config, Tensor, int], Stretched]] = {
    "default": _unchanged,
    "linear": _linear,
    "dynamic": _unchanged,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
