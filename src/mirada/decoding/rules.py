"""The options that penalise, ban or force tokens, before any is chosen."""

import numpy as np

from mirada.decoding.options import Options


def apply_rules(scores: np.ndarray, ids: np.ndarray, options: Options, prompt_length: int, limit: int) -> None:
    """Edit the `scores` of the token after `ids`, in place."""
    if options.repetition_penalty != 1:
        seen, penalty = scores[ids], np.float32(options.repetition_penalty)
        scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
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
    first_free = prompt_length + (prompt_length == 1 and bool(options.forced_bos_token_id))
    if len(ids) == first_free:
        scores[list(options.begin_suppress_tokens)] = -np.inf


def only_bans(options: Options) -> bool:
    """Whether the rules leave a token's score as it is, or else make it -inf."""
    return options.repetition_penalty == 1 and not options.forced_bos_token_id and not options.forced_eos_token_id


def _would_repeat(ids: np.ndarray, n: int) -> np.ndarray:
    """The tokens that have followed the last n - 1 before."""
    ends = np.arange(min(n - 1, len(ids)), len(ids))
    for back in range(1, n):
        if not len(ends):
            break
        ends = ends[ids[ends - back] == ids[-back]]
    return ids[ends]
