"""What training is compared with: the classic small-GPT recipe in plain PyTorch, and steps of transformers and PEFT.

python -m benchmarks.training_peers TRAIN VALID
"""

import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The settings that nanoGPT's README gives for a CPU.
LAYERS, WIDTH, HEADS, CONTEXT, BATCH, STEPS, WARM_UP, RATE = 4, 128, 4, 64, 12, 2000, 100, 1e-3


class ClassicBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        sizes = [(1, 3), (1, 1), (1, 4), (4, 1)]
        self.qkv, self.output, self.up, self.down = (nn.Linear(a * WIDTH, b * WIDTH, bias=False) for a, b in sizes)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.output(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class ClassicModel(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(*(ClassicBlock() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, each in self.named_parameters():
            if each.ndim == 2:
                nn.init.normal_(each, std=0.02 / math.sqrt(2 * LAYERS if "output" in name or "down" in name else 1))

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.body(self.tokens(windows[:, :-1]) + self.positions.weight) @ self.tokens.weight.T
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def classic(train: str, valid: str) -> float:
    """The loss over the whole validation text, measured once, at the end."""
    torch.manual_seed(0)
    numbers = {letter: number for number, letter in enumerate(sorted(set(train + valid)))}
    ids, valid_ids = (torch.tensor([numbers[letter] for letter in text]) for text in (train, valid))
    model, windows = ClassicModel(len(numbers)), ids.unfold(0, CONTEXT + 1, 1)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": (n - 1) / 10} for n in (1, 2)]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(STEPS):
        falling = 0.55 + 0.45 * math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))
        for group in optimiser.param_groups:
            group["lr"] = RATE * ((step + 1) / WARM_UP if step < WARM_UP else falling)
        _take_step(model(windows[torch.randint(len(windows), (BATCH,))]), model, optimiser)
    with torch.no_grad():
        whole = valid_ids.unfold(0, CONTEXT + 1, CONTEXT)
        return sum(float(model(some)) * len(some) for some in whole.split(32)) / len(whole)


def fine_tuner(name: str) -> Callable[[list[Any], list[int]], None]:
    """A step as transformers' Trainer takes it: padded to the batch's longest, clipped, and with fused AdamW."""
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(name).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-6, fused=True)

    def step(sequences: list[Any], labels: list[int]) -> None:
        ids = nn.utils.rnn.pad_sequence([torch.as_tensor(each) for each in sequences], batch_first=True)
        _take_step(model(ids, attention_mask=ids != 0, labels=torch.tensor(labels)).loss, model, optimiser)

    return step


def lora_tuner(name: str, rank: int, dtype: str) -> Callable[[Any, Any, Any], None]:
    """A step of PEFT's LoRA on every linear layer in the blocks, with all that makes it quicker on a CPU.

    That is fused attention, no dropout, no recomputation, no cache, and logits only where they are learnt.
    """
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="sdpa")
    model = get_peft_model(base, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")).train()
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5, fused=True)

    def step(ids: Any, rows: Any, labels: Any) -> None:
        logits = model(torch.as_tensor(ids)[None], use_cache=False, logits_to_keep=torch.as_tensor(rows)).logits
        _take_step(F.cross_entropy(logits[0].float(), torch.as_tensor(labels)), model, optimiser)

    return step


def _take_step(loss: Tensor, model: nn.Module, optimiser: torch.optim.Optimizer) -> None:
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()


if __name__ == "__main__":
    print(json.dumps({"valid_loss": classic(*(Path(name).read_text() for name in sys.argv[1:]))}))
