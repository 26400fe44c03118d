"""The precision int4: its formats, its rounding, and the measuring of a model's inputs."""

import pickle

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_kernels import dtypes, guarded, normal
from test_speed_paths import exact_and_rounded_logits

import mirada
from mirada.backends import widths
from mirada.backends.batch import Batch
from mirada.backends.lowering import ProgramBuilder
from mirada.engine import progress
from mirada.kernels.formats import GroupedMatrix, Packer, grouped
from mirada.kernels.formats.error_feedback import InputStatistics
from mirada.kernels.program import Variable
from mirada.kernels.thread_pool import thread_pool

IDS = [*np.random.default_rng(0).integers(3, 90, 30).tolist(), 2]
widths_in_bits = st.sampled_from([4, 6])


def run(matrix, x, threads=2):
    """A product, or for ids a look-up."""
    ops, table = ProgramBuilder(lambda _: matrix, lambda _: matrix, False), torch.empty(matrix.outputs, matrix.inputs)
    y = ops.linear(ops.input(0, x.shape[1]), table) if x.ndim == 2 else ops.embed(ops.input(0, 0), table)
    result, memory = guarded((len(x), y.width))
    y.home = Variable(lambda _: result)
    ops.finish([y]).run(thread_pool(threads), [x.numpy()], Batch([len(x)]))
    assert np.isnan(memory).sum() == len(memory) - result.size
    return torch.from_numpy(result)


def relative_error(ours, exact):
    return float(np.linalg.norm(ours - exact) / np.linalg.norm(exact))


@pytest.fixture
def four_bits(monkeypatch):
    """The tests' matrices are so small that they would all get six."""
    monkeypatch.setattr(widths, "MOST_SIX_BIT_WEIGHTS", 0)
    monkeypatch.setattr(widths, "SIX_BIT_SHARE", 0)


@given(st.integers(1, 210), st.integers(1, 1300), st.integers(16, 140), dtypes, widths_in_bits, st.booleans())
def test_a_product_is_close_and_a_row_has_its_own_bits(rows, inputs, outputs, dtype, bits, measured):
    weight, x = (normal(outputs, inputs) + 0.5).to(dtype), normal(rows, inputs)
    matrix = GroupedMatrix.pack(weight, Packer(2), bits, InputStatistics.of(x) if measured else None)
    together = run(matrix, x)
    assert ((together - x @ weight.float().T).abs() <= 10 / 2**bits * x.norm(dim=1, keepdim=True) + 1e-5).all()
    for count in range(1, 7):
        assert torch.equal(run(matrix, x[-count:], threads=1), together[-count:])


@given(st.integers(1, 700), st.integers(16, 140), widths_in_bits)
def test_a_look_up_gives_the_rows_that_a_product_uses(inputs, outputs, bits):
    weight = normal(outputs, inputs) * torch.linspace(0.5, 2, inputs) + 0.5
    weight[3, 0] = 100
    matrix = GroupedMatrix.pack(weight, Packer(), bits)
    rows = run(matrix, torch.arange(outputs))
    torch.testing.assert_close(rows, run(matrix, torch.eye(inputs)).T, rtol=1e-4, atol=1e-4)
    assert relative_error(rows, weight) < 2.5 / 2**bits


@given(st.integers(0, 63), st.integers(0, 63), st.sampled_from([-1.0, 1.0]), widths_in_bits)
def test_sums_never_overflow_when_inputs_and_weights_line_up(first, second, sign, bits):
    x = torch.zeros(1, 64)
    x[0, first], x[0, second] = sign, 1
    weight = torch.cat([x, -x]).repeat(8, 1)
    np.testing.assert_allclose(run(GroupedMatrix.pack(weight, Packer(), bits), x), x @ weight.T, rtol=0.15)


def test_measured_inputs_make_the_error_on_new_ones_smaller():
    weight, mixing = normal(200, 512), normal(12, 512) / 2
    x = (normal(900, 512) + normal(900, 12) @ mixing) * torch.logspace(-0.5, 0.5, 512)[torch.arange(512) * 37 % 512]
    seen, new = x.split(600)
    blind, fitted = (GroupedMatrix.pack(weight, Packer(), 4, inputs) for inputs in (None, InputStatistics.of(seen)))
    assert relative_error(run(fitted, new), new @ weight.T) < 0.6 * relative_error(run(blind, new), new @ weight.T)


def test_a_huge_input_channel_stays_exact():
    weight, x = normal(200, 256), normal(300, 256)
    x[0, 3] = 5000  # an attention sink
    ours = run(GroupedMatrix.pack(weight, Packer(), 4, InputStatistics.of(x)), x)
    assert (ours - x @ weight.T).abs().max() < 8  # the ordinary channels' sum is about 16


@pytest.mark.parametrize("x", [torch.zeros(0, 70), torch.zeros(9, 70), torch.full((9, 70), torch.nan), normal(1, 70)])
@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e12])
def test_inputs_that_tell_little_do_no_harm(x, scale):
    weight, new = scale * normal(20, 70), normal(50, 70)
    ours = run(GroupedMatrix.pack(weight, Packer(), 4, InputStatistics.of(x)), new)
    assert (ours - new @ weight.T).norm() <= 0.15 * (new @ weight.T).norm() + 1e-20


def test_a_matrix_is_the_same_when_packed_in_parts(monkeypatch):
    weight, inputs = normal(300, 130), InputStatistics.of(normal(100, 130))
    whole = GroupedMatrix.pack(weight, Packer(), 4, inputs)
    monkeypatch.setattr(grouped, "WEIGHTS_AT_ONCE", 1)
    x = normal(5, 130)
    torch.testing.assert_close(
        run(GroupedMatrix.pack(weight, Packer(3), 4, inputs), x), run(whole, x), atol=0.2, rtol=0
    )


@pytest.mark.parametrize("name", [*tiny.DECODERS, *tiny.ENCODERS, *tiny.ENCODER_DECODERS, *tiny.REREADERS])
def test_every_family_is_close_to_float32(saved, name):
    exact, rough = exact_and_rounded_logits(saved(name)[0], "int4", IDS)
    assert 0 < relative_error(rough, exact) < 0.3


def test_the_same_bits_at_any_thread_count_alone_batched_and_drafted(saved, four_bits):
    prompts, options = ["The kettle", "x" * 150, *map(str, range(9))], {"max_new_tokens": 9, "num_beams": 2}
    alone, together = (mirada.load(saved("llama")[0], precision="int4", threads=threads) for threads in (1, 3))
    np.testing.assert_array_equal(alone.logits(IDS), together.logits(IDS))
    assert [alone.generate(prompt, **options) for prompt in prompts] == together.generate(prompts, **options)
    repeating = {"max_new_tokens": 150, "repetition_penalty": 0.01, "min_new_tokens": 150}
    assert alone.generate("ab", **repeating) == together.generate("ab", speculate=False, **repeating)


def test_it_saves_edits_and_pickles_its_exact_weights(saved, tmp_path, four_bits):
    exact, model = mirada.load(saved("gpt2")[0]).logits(IDS), mirada.load(saved("gpt2")[0], precision="int4")
    rough, calls = model.logits(IDS), []
    model.save(tmp_path / "out")
    np.testing.assert_array_equal(mirada.load(tmp_path / "out").logits(IDS), exact)
    with model.network.decoder.blocks[0].register_forward_hook(lambda *_: calls.append(1)):
        model.freeze()
    assert not calls
    np.testing.assert_array_equal(model.logits(IDS), rough)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).logits(IDS), rough)
    assert model.network
    tiny.assert_close(model.logits(IDS), exact)


def test_progress_goes_to_standard_error(saved, monkeypatch, capsys):
    folder = saved("llama")[0]
    monkeypatch.setitem(progress.MOST_QUIET_WEIGHTS, "int4", 0)
    mirada.load(folder, precision="int4")
    printed = capsys.readouterr()
    assert not printed.out and printed.err.endswith("int4: 100%\n")
