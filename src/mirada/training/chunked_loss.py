"""A loss over a vocabulary, a chunk of rows at a time, so that the logits of a whole batch never exist."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

CPU_LOGITS, GPU_LOGITS = 2**23, 2**27  # in a chunk
FEWEST_ROWS = 128  # each chunk reads the whole output layer

Score = Callable[[Tensor, Tensor], Tensor]  # from hidden states and their labels to the sum of their losses


def chunked_loss(score: Score, head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    """`score(hidden, labels)`, with the same gradients. `head` has all the parameters that it uses."""
    outputs = max(layer.out_features for layer in head.modules() if isinstance(layer, nn.Linear))
    chunks = math.ceil(len(hidden) / max(FEWEST_ROWS, (CPU_LOGITS if hidden.is_cpu else GPU_LOGITS) // outputs))
    if chunks <= 1:
        return score(hidden, labels)
    if not torch.is_grad_enabled():
        return torch.stack(list(map(score, hidden.chunk(chunks), labels.chunk(chunks)))).sum(0)
    learning = [each for each in head.parameters() if each.requires_grad]
    return _GradientFirst.apply(score, chunks, labels, hidden, *learning)


class _GradientFirst(torch.autograd.Function):
    """A chunk's gradient is worked out while its logits are at hand. The backward pass only scales it."""

    @staticmethod
    def forward(ctx: Any, score: Score, chunks: int, labels: Tensor, hidden: Tensor, *parameters: Tensor) -> Tensor:
        losses, of_rows, of_parameters = [], [], list[Tensor]()
        for rows, own in zip(hidden.detach().chunk(chunks), labels.chunk(chunks), strict=True):
            with torch.enable_grad():
                loss = score(rows.requires_grad_(), own)
            of_chunk, *more = torch.autograd.grad(loss, [rows, *parameters])
            of_parameters = list(map(Tensor.add_, of_parameters, more)) or more
            losses.append(loss.detach())
            of_rows.append(of_chunk)
        ctx.gradients = [torch.cat(of_rows), *of_parameters]
        return torch.stack(losses).sum(0)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, *(each.mul_(weight.reshape(())) for each in gradients)
