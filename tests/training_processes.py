"""What each of two processes does under torchrun, for test_training_gradients.py."""

import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import lessons
import torch.distributed as dist
from safetensors.torch import save_file

import mirada
from mirada.training.cluster import whole
from mirada.training.learner import Learner

KINDS = ("ddp", "fsdp")
EXACT = {"steps": 8, "validate_every": 4, "threads": 1, "dropout": 0}
LM = {**EXACT, **lessons.SMALL, "tokenizer": "char", "context": 16, "batch_size": 5, "hold_out": 0.1}


def write_data(folder):
    return {
        "lm": lessons.text(folder, 40),
        "chat": lessons.uneven_chats(folder),
        "translate": lessons.translations(folder, 9),
        "embed": lessons.matches(folder),
    }


def runs(start):
    """Batches of 3 over 4 examples leave one process without any in every other step."""
    lora = {"model": start, "lora_rank": 3, "batch_size": 3, "accumulate": 2, "activation_checkpointing": True}
    return {
        "lm": ("lm", LM),
        "lora": ("chat", EXACT | lora),
        "embed": ("embed", EXACT | lora | {"hold_out": 0.3, "steps": 4}),
        "tied": ("translate", EXACT | lessons.SMALL | {"source": "en", "target": "ca", "hold_out": 0.2}),
        "recurrent": ("translate", EXACT | lessons.SMALL | {"arch": "lstm", "hold_out": 0.2}),
    }


def interrupted(data, out, at=5, task="lm", options=LM):
    """Ctrl-C comes during a step, and to the first process only."""
    gradient = Learner.gradient

    def pressed(self, step):
        if step == at and not (dist.is_initialized() and dist.get_rank()):
            signal.raise_signal(signal.SIGINT)
        return gradient(self, step)

    with mock.patch.object(Learner, "gradient", pressed), suppress(KeyboardInterrupt):
        mirada.train(task, data, out, **options)
        raise AssertionError("The run went on")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def main(folder, start):
    dist.init_process_group("gloo")
    data = {"lm": folder / "text.txt", "chat": folder / "chats.jsonl", "translate": folder / "pairs.tsv"}
    data["embed"] = folder / "matches.csv"
    for parallel in KINDS:
        options = {"model": start, "dropout": 0, "batch_size": 4, "parallel": parallel, "accumulate": 2}
        objective, learner = lessons.learner("chat", data["chat"], folder, **options)
        learner.gradient(0)
        gradients = dict(objective.model.checkpoint.tensors(lambda parameter: whole(parameter.grad)))
        if dist.get_rank() == 0:
            save_file(gradients, folder / f"{parallel}.safetensors")
        for name, (task, options) in runs(start).items():
            mirada.train(task, data[task], folder / f"{name}-{parallel}", parallel=parallel, **options)
    mirada.train("lm", data["lm"], folder / "begun-alone", resume=True, parallel="fsdp")
    interrupted(data["lm"], folder / "begun-sharded", options=LM | {"parallel": "fsdp"})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
