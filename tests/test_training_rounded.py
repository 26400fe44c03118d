"""LoRA over a base in int8 or int4 learns what it does in float32, and never holds that base in float32."""

import lessons
import pytest
import torch
import torch.nn.functional as F
import training_processes
from hypothesis import given, settings
from hypothesis import strategies as st
from test_training_adapters import DATA

import mirada
from mirada import InputError
from mirada.kernels.formats import GroupedMatrix, Int8Matrix, Packer
from mirada.kernels.formats.error_feedback import InputStatistics
from mirada.kernels.training import rounded, rowwise
from mirada.nn.feed_forward import activation_layer
from mirada.training.rounded_base import RoundedWeight, _GatedProduct, _Product


def error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def input_gradient(weight, bits, g, gives_logits=False):
    """Ours, and that of the rounded matrix in float32."""
    width = weight.shape[1]
    sizes = InputStatistics.of(torch.randn(64, width) * (1 + 300 * (torch.arange(width) == 127)), bits < 8)
    matrix = (
        Int8Matrix.pack(weight, Packer(), sizes) if bits == 8 else GroupedMatrix.pack(weight, Packer(), bits, sizes)
    )
    products, x = rounded.RoundedProducts(matrix, gives_logits), torch.zeros(len(g), width, requires_grad=True)
    _Product.apply(x, products, None, None, None).backward(g)
    return x.grad, g @ products.forward(torch.eye(width), None).T


@settings(max_examples=20)
@given(st.sampled_from([17, 64, 200]), st.sampled_from([24, 128, 300]), st.sampled_from([4, 6, 8]), st.integers(-12, 3))
def test_the_backward_product_is_the_forward_one_transposed(outputs, inputs, bits, exponent):
    """With an outlier among the inputs and among the gradients, rows of any size, and weights that share a mean."""
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs) * torch.rand(outputs, 1).add(0.2) + torch.randn(inputs)
    g = torch.randn(7, outputs) * 10.0**exponent * torch.logspace(0, 3, 7)[:, None]
    g[:, 3] *= 20
    assert max(map(error, *input_gradient(weight, bits, g))) < 0.05


@pytest.mark.parametrize("bits", [4, 8])
def test_the_rows_that_fill_a_panel_cost_the_others_no_accuracy(bits):
    torch.manual_seed(0)
    whole, filled = (input_gradient(torch.randn(outputs, 64), bits, torch.eye(256, outputs)) for outputs in (256, 263))
    assert error(*filled) < 1.2 * error(*whole)


def test_a_large_matrix_is_transposed_in_parts(monkeypatch):
    weight, g, found = torch.randn(100, 300), torch.randn(5, 100), []
    for room in (2**30, 2 * 128 * 64):
        monkeypatch.setattr(rounded, "TRANSPOSED_BYTES", room)
        torch.manual_seed(0)
        found.append(input_gradient(weight, 8, g)[0])
    assert torch.equal(*found)


def test_unlikely_tokens_keep_their_share_of_the_gradient():
    """Half of the vocabulary is alike, and holds nearly all the probability."""
    torch.manual_seed(0)
    weight, g = torch.randn(8192, 64), torch.zeros(1, 8192)
    weight[:4096] += 3 * torch.randn(64)
    g[0, :4096], g[0, -1] = torch.rand(4096).softmax(0), -1
    assert error(*input_gradient(weight, 8, g, gives_logits=True)) < 0.03


@pytest.mark.parametrize(
    ("task", "start", "precision"),
    [
        *(
            ("chat", start, "int8")
            for start in ("gpt2", "falcon-alibi", "gemma2", "granite-moe", "qwen3.5-moe", "lfm2")
        ),
        *(("chat", start, "int4") for start in ("llama", "gemma4", "phi3")),
        *(("classify", start, "int8") for start in ("bert", "deberta-v2", "modernbert", "qwen2")),
        ("summarize", "t5", "int8"),
        ("summarize", "bart", "int4"),
    ],
)
def test_the_gradient_is_that_of_float32(tmp_path, saved, monkeypatch, task, start, precision):
    """Tiny random models magnify any change in activations, so the exact gradient is taken at the rounded ones."""
    options = {"model": saved(start)[0], "adapter": True, "lora_rank": 4, "dropout": 0, "threads": 1}
    data = DATA[task](tmp_path, 8)
    exact, learner = (lessons.learner(task, data, tmp_path, precision=x, **options)[1] for x in ("float32", precision))
    pairs = list(zip(learner.network.parameters(), exact.network.parameters(), strict=True))
    weights = {ours.products: theirs for ours, theirs in pairs if hasattr(ours, "products")}
    learning = [(ours, theirs) for ours, theirs in pairs if ours.requires_grad]
    torch.manual_seed(0)
    for ours, theirs in learning:
        ours.data = theirs.data.add_(torch.randn_like(theirs), alpha=0.02)
    assert learner.gradient(0) == pytest.approx(exact.gradient(0), rel=0.03)
    found, multiply = torch.cat([ours.grad.flatten() for ours, _ in learning]), _Product.apply

    def straight_through(x, products, bias, a, b):
        y = F.linear(x, weights[products] + (0 if a is None else b @ a), bias)
        return multiply(x, products, bias, a, b).detach() + (y - y.detach())

    def gated(gate, up, activation, *others):
        hidden = activation_layer(activation)(gate) * up
        return straight_through(rowwise.gated(gate, up, activation)[0] + (hidden - hidden.detach()), *others)

    monkeypatch.setattr(_Product, "apply", straight_through)
    monkeypatch.setattr(_GatedProduct, "apply", gated)
    learner.gradient(0)
    expected = torch.cat([ours.grad.flatten() for ours, _ in learning])
    assert 0 < error(found, expected) < {"int8": 0.05, "int4": 0.15}[precision]

    frozen = [each for each in learner.network.parameters() if not each.requires_grad and each.ndim == 2]
    held = sum(each.numel() for each in frozen if not isinstance(each, RoundedWeight))
    assert held < 0.15 * sum(each.numel() for each in frozen)
    assert all(each.untyped_storage().nbytes() == 4 for each in frozen if isinstance(each, RoundedWeight))


@pytest.mark.parametrize(("task", "start", "precision"), [("chat", "llama", "int4"), ("classify", "bert", "int8")])
def test_a_run_learns_and_resumes_to_the_same_adapter(tmp_path, saved, task, start, precision):
    data = DATA[task](tmp_path, 20)
    options = {"model": saved(start)[0], "lora": True, "precision": precision, "valid": data, "threads": 1}
    options |= {"steps": 12, "validate_every": 4, "learning_rate": 0.01, "activation_checkpointing": task == "chat"}
    result = mirada.train(task, data, tmp_path / "whole", **options)
    losses = lessons.logged(result.folder, "valid_loss")
    assert losses[-1] < losses[0]
    assert mirada.load(result.folder, precision=precision)

    training_processes.interrupted(data, tmp_path / "broken", task=task, options=options)
    with pytest.raises(InputError, match=f"began with --precision {precision}, which --resume can't change to float32"):
        mirada.train(task, data, tmp_path / "broken", resume=True, precision="float32")
    mirada.train(task, data, tmp_path / "broken", resume=True, precision=precision)
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("whole", "broken")}) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "int8 can't learn; add --lora"),
        ({"lora": True, "parallel": "fsdp"}, "can't shard weights in int8"),
    ],
)
def test_refusals(tmp_path, saved, options, words):
    with pytest.raises(InputError, match=words):
        mirada.train(
            "lm", lessons.text(tmp_path), tmp_path / "out", model=saved("llama")[0], precision="int8", **options
        )
    assert not (tmp_path / "out").exists()
