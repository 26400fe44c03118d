"""A network in training: its weights in place, and the gradient of a step, over any number of parts and processes."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mirada.backends.widths import packed_bytes
from mirada.errors import InputError
from mirada.machine import require_memory
from mirada.nn import Block, DotProductAttention
from mirada.training.adapter import AdapterWriter
from mirada.training.cluster import Cluster, whole
from mirada.training.initial import Role, roles
from mirada.training.looked_up import looked_up
from mirada.training.lora import Adapted, adapt
from mirada.training.objectives.base import Objective, Sample
from mirada.training.on_kernels import use_kernels
from mirada.training.optimiser import Optimiser
from mirada.training.plan import Plan
from mirada.training.rounded_base import RoundedWeight, use_rounded_base

CPU_PART_BYTES, GPU_PART_BYTES = 2e9, 8e9  # of activations; a larger step is worked through in parts
ROUNDED_PART_BYTES = 1e9  # where memory is short enough to round the base model
KEPT_BY_A_BLOCK, KEPT_BY_A_ROUNDED_BLOCK = 22, 12  # for each token, about: float32 vectors as wide as the model
KEPT_BY_THE_LOSS = 3  # rows of logits, where they aren't made a chunk at a time
KEPT_BY_A_CELL = 40  # with its padding
VALIDATION_TOKENS = 2048


class Loss(nn.Module):
    """DDP and FSDP2 need all of a step to happen inside one `forward`."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.network, self._loss = objective.model.network, objective.loss

    def forward(self, samples: Any) -> Tensor:
        return self._loss(samples())  # they come in a function, or the wrappers would search them for tensors


class Learner:
    def __init__(self, objective: Objective, plan: Plan, cluster: Cluster) -> None:
        self._objective, self._plan, self._cluster = objective, plan, cluster
        self._settings, self._checkpoint = objective.settings, objective.model.checkpoint
        self.network: nn.Module = objective.model.network
        self._loss = Loss(objective)
        self._adapter: AdapterWriter | None = None
        self._arrange()
        kinds = roles(self.network)
        learning = {name: each for name, each in self.network.named_parameters() if each.requires_grad}
        rules = {name: plan.rule(kinds[name], not self._checkpoint.stores(each)) for name, each in learning.items()}
        self.size = sum(each.numel() for each in self.network.parameters())
        self.learning_size = sum(each.numel() for each in learning.values())
        self._token_bytes = self._activation_bytes()
        if cluster.device.type == "cpu":
            self._require_memory()
            if self._settings.hardware.rounded:
                use_rounded_base(self.network, self._checkpoint, cluster.placement)
            use_kernels(self.network)
        self._fill(kinds)
        parameters = {name: self.network.get_parameter(name) for name in learning}
        self.optimiser = Optimiser(parameters, rules, cluster, looked_up(self.network) if cluster.size == 1 else {})
        self._together: Any = cluster.replicated(self._loss)

    def gradient(self, step: int) -> float:
        """Leaves the step's gradient in the parameters, and returns this process's share of its loss."""
        epoch, examples = self._plan.batch_at(step)
        parts, totals = self._parts(self._objective.train.draw, examples, epoch)
        self._loss.train()
        self.optimiser.clear_gradients()
        self._preview(parts, step)
        loss = torch.zeros((), device=self._cluster.device)
        for number, (samples, weight) in enumerate(parts, 1):
            self._seed(step, number)
            postponed = number < len(parts) and self._together is not self._loss
            with self._together.no_sync() if postponed else nullcontext():
                # Dividing by the targets of the whole step makes each count the same, however the step is split.
                share = (self._sums(self._together, samples) / totals.clamp(min=1)).sum() * weight
                (share * self._cluster.size).backward()  # the processes' gradients are averaged, not added
            loss += share.detach()
        return float(loss)

    @torch.no_grad()
    def validation_loss(self, after_batch: Callable[[], None]) -> float:
        data, size = self._objective.valid, self._cluster.size
        assert data
        self._loss.eval()
        batch, sums, targets = size * max(1, VALIDATION_TOKENS * data.count // data.tokens), [], []
        batch = self._plan.batch if self._objective.contrastive else batch
        for start in range(0, data.count, batch):
            parts, totals = self._parts(data.draw, np.arange(start, min(data.count, start + batch)), 0)
            self._preview(parts, 0)
            sums += [(self._sums(self._loss, samples) * weight).tolist() for samples, weight in parts]
            targets.append(totals.tolist())
            after_batch()
        own = float((np.sum(sums, 0) / np.sum(targets, 0).clip(1)).sum())
        return sum(self._cluster.gather([own])[0])

    def export(self, folder: Path) -> None:
        """An adapter, or an ordinary Hugging Face folder with any LoRA merged in. Every process has to call this."""
        adapted = {layer.weight: layer for layer in self.network.modules() if isinstance(layer, Adapted)}
        units = self._objective.units()

        def value(parameter: nn.Parameter) -> Tensor:
            learnt = (adapted[parameter].merged() if parameter in adapted else whole(parameter)).float().cpu()
            return learnt * units[parameter][0] + units[parameter][1] if parameter in units else learnt

        if self._adapter:
            tensors = self._adapter.tensors(value)
            if self._cluster.first:
                self._adapter.save(folder, tensors)
        elif self._cluster.first:
            self._checkpoint.save(folder, value, torch.float32, overwrite=True)
        elif self._cluster.sharded:
            for _ in self._checkpoint.tensors(value):  # hands its rows to the first process
                pass

    def _arrange(self) -> None:
        for asked, name in (
            (self._settings.lora_rank, "--lora"),
            (self._settings.hardware.activation_checkpointing, "--activation-checkpointing"),
        ):
            if asked and self._objective.model.recurrent:
                raise InputError(f"{name} works on a Transformer's blocks, and a recurrent model has none")
        for name, head in self._objective.model.heads.items():
            head.requires_grad_(name in self._objective.heads)  # one that gets no gradient would make DDP wait
        if self._settings.saves_adapter:
            self._adapter = AdapterWriter(self._checkpoint, self._settings.task, self._settings.lora_rank)
        if self._settings.lora_rank:
            adapt(self.network, self._settings.lora_rank, self._adapter.layers if self._adapter else None)
        dropout = self._settings.recipe.dropout
        for name, module in self.network.named_modules():
            ends_sublayer = name.endswith(("attention.dropout", "feed_forward.dropout", "output.dropout"))
            if isinstance(module, nn.Dropout) and dropout is not None and (ends_sublayer or module.p):
                module.p = dropout
            if isinstance(module, DotProductAttention) and dropout == 0:
                module.dropout = dropout
            if isinstance(module, Block) and self._settings.hardware.activation_checkpointing:
                module.forward = partial(_recomputed, module.forward)  # type: ignore[method-assign]

    def _require_memory(self) -> None:
        cluster, data, rounded = self._cluster, self._objective.train, self._settings.hardware.rounded
        weights = packed_bytes(self.network, rounded) + 4 * self.learning_size if rounded else 4 * self.size
        needed = (weights + 12 * self.learning_size) // (cluster.size if cluster.sharded else 1)
        lighter = {None: "--lora with --precision int8, ", "int8": "--precision int4, "}.get(rounded, "")
        advice = f"choose a smaller one, or try {lighter}--activation-checkpointing or a shorter --context"
        require_memory(needed + self._token_bytes * data.tokens // data.count, "Training this model", advice)

    def _activation_bytes(self) -> int:
        """Roughly what one token keeps until its gradient is known."""
        blocks = sum(isinstance(module, Block) for module in self.network.modules())
        recomputed = self._settings.hardware.activation_checkpointing
        kept = KEPT_BY_A_ROUNDED_BLOCK if self._settings.hardware.rounded else KEPT_BY_A_BLOCK
        vectors, logits = blocks + kept if recomputed else blocks * kept, 0
        if self._objective.model.recurrent:  # an additive score keeps a vector for each token of the source
            data, network = self._objective.train, self._objective.network
            scores = data.tokens // data.count if network.attention in ("additive", "concat") else 0
            vectors = network.layers * KEPT_BY_A_CELL + 3 * scores
            logits = len(network.head.weight)
        return 4 * (vectors * self._objective.width + KEPT_BY_THE_LOSS * logits)

    def _fill(self, kinds: dict[str, Role]) -> None:
        """A block is sharded as soon as it is filled, so no process ever holds the whole of a sharded model."""
        waiting = {parameter: name for name, parameter in self.network.named_parameters()}
        units = self._objective.units()
        for unit in [*(module for module in self.network.modules() if isinstance(module, Block)), self._loss]:
            for parameter in unit.parameters():
                if (name := waiting.pop(parameter, None)) and not isinstance(parameter, RoundedWeight):
                    stored = self._checkpoint.stores(parameter)
                    new = partial(kinds[name].drawn, name, parameter.shape, self._settings.seed)
                    value = self._checkpoint.value(parameter) if stored else new()
                    if stored and parameter in units:
                        value = (value.float() - units[parameter][1]) / units[parameter][0]
                    parameter.data = torch.empty(value.shape, device=self._cluster.device).copy_(value)
            self._cluster.shard(unit)
        for buffer in self.network.buffers():
            buffer.data = buffer.data.to(self._cluster.device)

    def _parts(self, draw: Any, examples: np.ndarray, epoch: int) -> tuple[list[tuple[list[Sample], float]], Tensor]:
        """This process's samples in parts, and how many targets each term of the loss has in all processes.

        Every process must run as many parts, so one that has too few samples runs another's at a weight of 0.
        """
        cluster = self._cluster
        samples = [draw(index, epoch) for index in examples[cluster.rank :: cluster.size].tolist()]
        room = CPU_PART_BYTES if cluster.device.type == "cpu" else GPU_PART_BYTES
        most = (ROUNDED_PART_BYTES if self._settings.hardware.rounded else room) / self._token_bytes
        needed = self._settings.hardware.accumulate or math.ceil(sum(sample.tokens for sample in samples) / most)
        counts, *targets = cluster.gather([min(needed, len(samples)), *self._objective.targets(samples)])
        parts = [samples[start :: int(max(counts))] for start in range(int(max(counts)))]
        weighted = [(part, 1.0) if part else ([draw(int(examples[0]), epoch)], 0.0) for part in parts]
        return weighted, torch.tensor([float(sum(each)) for each in targets], device=cluster.device)

    def _preview(self, parts: list[tuple[list[Sample], float]], step: int) -> None:
        def run(number: int) -> Tensor:
            self._seed(step, number + 1)  # the same dropout as when the part runs again
            return self._sums(self._loss, parts[number][0])

        self._objective.preview(parts, run, self._cluster)

    def _sums(self, loss: nn.Module, samples: list[Sample]) -> Tensor:
        narrow = self._settings.hardware.precision == "bfloat16"
        with torch.autocast(self._cluster.device.type, torch.bfloat16) if narrow else nullcontext():
            return loss(lambda: samples)

    def _seed(self, step: int, part: int) -> None:
        """Dropout follows from the step's number, so a checkpoint needs no generator's state."""
        seed = np.random.SeedSequence([self._settings.seed, step, part, self._cluster.rank]).generate_state(1)[0]
        (torch.default_generator if self._cluster.device.type == "cpu" else torch).manual_seed(int(seed))


def _recomputed(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The backward pass runs it again, and must find the same layout of rows."""
    from torch.utils.checkpoint import checkpoint

    return checkpoint(copy_context().run, forward, *args, use_reentrant=False, **kwargs)
