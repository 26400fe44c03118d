"""What the options do to the logits before a token is chosen: penalise, ban or force some, and warp the rest."""

import numpy as np

from mirada.decoding.options import Options
from mirada.kernels import select

FEW = 256  # up to here, keeping the best in order beats partitioning


def process_logits(scores: np.ndarray, ids: np.ndarray, options: Options, prompt_length: int, limit: int) -> None:
    """Edit the `scores` of the token after `ids`, in place."""
    if options.logit_bias:
        tokens, amounts = options.biases
        scores[tokens] += amounts
    if options.repetition_penalty != 1:
        seen, penalty = scores[ids], np.float32(options.repetition_penalty)
        scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
    if options.presence_penalty or options.frequency_penalty:
        written, counts = np.unique(ids[prompt_length:], return_counts=True)
        scores[written] -= (options.presence_penalty + options.frequency_penalty * counts).astype(np.float32)
    if options.no_repeat_ngram_size:
        scores[_would_repeat(ids, options.no_repeat_ngram_size)] = -np.inf
    for *start, last in options.bad_words_ids:
        if (start or last not in options.eos_token_id) and ids[len(ids) - len(start) :].tolist() == start:
            scores[last] = -np.inf
    least = options.min_length if options.min_new_tokens is None else prompt_length + options.min_new_tokens
    if len(ids) < least:
        scores[list(options.eos_token_id)] = -np.inf
    for forced, length in ((options.forced_bos_token_id, 1), (options.forced_eos_token_id, limit - 1)):
        if forced and len(ids) == length:
            scores[:] = -np.inf
            scores[list(forced)] = 0
    if options.suppress_tokens:
        scores[list(options.suppress_tokens)] = -np.inf
    if options.begin_suppress_tokens and len(ids) == first_free(options, prompt_length):
        scores[list(options.begin_suppress_tokens)] = -np.inf


def first_free(options: Options, prompt_length: int) -> int:
    """The position of the first token that the model chooses."""
    return prompt_length + (prompt_length == 1 and bool(options.forced_bos_token_id))


def only_bans(options: Options) -> bool:
    """Whether the processors leave a token's score as it is, or else make it -inf."""
    shifts = options.logit_bias or options.presence_penalty or options.frequency_penalty
    return options.repetition_penalty == 1 and not (
        shifts or options.forced_bos_token_id or options.forced_eos_token_id
    )


def _would_repeat(ids: np.ndarray, n: int) -> np.ndarray:
    """The tokens that have followed the last n - 1 before."""
    ends = np.arange(min(n - 1, len(ids)), len(ids))
    for back in range(1, n):
        if not len(ends):
            break
        ends = ends[ids[ends - back] == ids[-back]]
    return ids[ends]


def warp(scores: np.ndarray, options: Options, at_least: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Temperature, then top-k, top-p and min-p. Tokens that tie stay in together.

    Returns the tokens that may be drawn, and their weights, of which the highest is 1.
    """
    limited = 0 < options.top_k < len(scores)
    tokens = _highest(scores, max(options.top_k, at_least)) if limited else np.arange(len(scores))
    weights = select.weights(scores[tokens] if limited else scores, options.temperature)
    floor = max(options.min_p, select.nucleus_floor(weights, options.top_p) if options.top_p < 1 else 0.0)
    if floor and at_least > 1:
        floor = min(floor, float(weights[_highest(weights, at_least)].min()))
    kept = np.flatnonzero(weights >= max(floor, 1e-37))
    return tokens[kept], weights[kept]


def _highest(values: np.ndarray, k: int) -> np.ndarray:
    """The places of the k highest values, and of any that tie with the last."""
    if k > FEW:
        return np.flatnonzero(values >= np.partition(values, -min(k, len(values)))[-min(k, len(values))])
    best = select.best(values, k + 1)
    return (
        np.flatnonzero(values >= values[best[k]])
        if len(best) > k and values[best[k]] == values[best[k - 1]]
        else best[:k]
    )
