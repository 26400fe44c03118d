"""Each kernel against its plain twin, on any shape, and the promise that a row's bits are its own."""

import multiprocessing

import numpy as np
import pytest
import torch
from formulas import patterns
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from mirada import InputError, nn
from mirada.ops import Heads, Mask, Rotation, ScoreBias
from mirada.ops.batch import Batch, Context
from mirada.ops.batched import BatchOps
from mirada.ops.cache import Cache, CachedSequence, Sums
from mirada.ops.cpu import select
from mirada.ops.cpu.packing import Packer
from mirada.ops.cpu.program import Variable
from mirada.ops.cpu.recording import Recording
from mirada.ops.cpu.team import team
from mirada.ops.plain import ACTIVATIONS

GUARD = 64
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


def guarded(shape):
    """An array between two runs of NaN: a read past its ends spoils the result, and a write shows."""
    memory = np.full(int(np.prod(shape)) + 2 * GUARD, np.nan, np.float32)
    return memory[GUARD:-GUARD].reshape(shape), memory


def on_kernels(forward, batch, *inputs, matrices=(), threads=2, int8=False):
    arrays = [x.numpy() for x in inputs]
    for number, array in enumerate(arrays):
        if array.ndim == 2:
            arrays[number] = guarded(array.shape)[0]
            arrays[number][:] = array
    packed = {matrix: Packer().pack(matrix) for matrix in matrices}
    ops = Recording(packed, (lambda matrix: Packer().quantise(packed[matrix])) if int8 else packed.get, batch)
    output = forward(ops, *(ops.input(number, array) for number, array in enumerate(arrays)))
    result, memory = guarded((batch.rows, output.width))
    output.home = Variable(lambda _: result)
    ops.finish([output]).run(team(threads), batch, tuple(arrays))
    assert np.isnan(memory[:GUARD]).all() and np.isnan(memory[-GUARD:]).all()
    return result


def assert_twins(forward, batch, *inputs, **options):
    ours = on_kernels(forward, batch, *inputs, **options)
    np.testing.assert_allclose(ours, forward(BatchOps(batch), *inputs).numpy(), rtol=2e-5, atol=2e-5)
    return ours


@given(
    st.integers(1, 210),
    st.integers(1, 1100),
    st.integers(1, 140),
    dtypes,
    st.sampled_from([None, *ACTIVATIONS]),
    st.booleans(),
)
def test_linear(rows, inputs, outputs, dtype, activation, extras):
    weight, x, other = (normal(outputs, inputs) / inputs**0.5).to(dtype), normal(rows, inputs), normal(rows, outputs)

    def forward(ops, x, other):
        matrix = weight.float() if isinstance(ops, BatchOps) else weight
        if extras:
            return ops.linear(x, matrix, normal(outputs), activation=activation, times=other, plus=other)
        return ops.linear(x, matrix, None, activation=activation, times=normal(outputs))

    together = assert_twins(forward, Batch([rows]), x, other, matrices=[weight])
    alone = on_kernels(forward, Batch([1]), x[-1:], other[-1:], matrices=[weight], threads=1)
    np.testing.assert_array_equal(alone[0], together[-1])


@given(st.integers(1, 210), st.integers(1, 1300), st.integers(16, 140), dtypes)
def test_linear_in_8_bits(rows, inputs, outputs, dtype):
    weight, x = (normal(outputs, inputs) + 0.5).to(dtype), normal(rows, inputs)

    def forward(ops, x):
        return ops.linear(x, weight, normal(outputs))

    together = on_kernels(forward, Batch([rows]), x, matrices=[weight], int8=True)
    error = together - (x @ weight.float().T + normal(outputs)).numpy()
    assert (np.abs(error) <= 0.07 * x.norm(dim=1, keepdim=True).numpy() + 1e-5).all()
    alone = on_kernels(forward, Batch([1]), x[-1:], matrices=[weight], int8=True, threads=1)
    np.testing.assert_array_equal(alone[0], together[-1])


@given(st.integers(0, 63), st.integers(0, 63), st.sampled_from([-1.0, 1.0]))
def test_8_bits_never_overflow_when_inputs_and_weights_line_up(first, second, sign):
    """After the rotation these are all at their limit together, which is the worst case for sums in 16 bits."""
    x = torch.zeros(1, 64)
    x[0, first], x[0, second] = sign, 1
    weight = torch.cat([x, -x]).repeat(8, 1)
    ours = on_kernels(lambda ops, x: ops.linear(x, weight, None), Batch([1]), x, matrices=[weight], int8=True)
    np.testing.assert_allclose(ours, (x @ weight.T).numpy(), rtol=0.03)


def test_8_bits_survive_huge_channels():
    weight, x = normal(200, 256), normal(9, 256)
    weight[7, 3], x[:, 3] = 40, 2000  # an attention sink
    weight[:, 5], x[:, 5] = 3 + 0.02 * weight[:, 5], 100  # GPT-2's output layer
    ours = on_kernels(lambda ops, x: ops.linear(x, weight, None), Batch([9]), x, matrices=[weight], int8=True)
    assert np.abs(ours - (x @ weight.T).numpy()).max() < 1.5  # the ordinary channels' sum is about 16


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    x, one = (
        torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e12, -100, 100, 1e12])])[:, None],
        torch.ones(1, 1),
    )
    ours = on_kernels(
        lambda ops, x: ops.linear(x, one, None, activation=activation), Batch([len(x)]), x, matrices=[one]
    )
    np.testing.assert_allclose(ours, ACTIVATIONS[activation](x.double()).numpy(), rtol=3e-7, atol=6e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_widens_exactly(dtype):
    table = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 256)
    ours = on_kernels(lambda ops, ids: ops.embed(ids, table), Batch([256]), torch.arange(256))
    np.testing.assert_array_equal(ours, table.float().numpy())


@given(st.integers(1, 40), st.integers(1, 150), st.integers(1, 70), dtypes, st.booleans())
def test_embed(rows, count, width, dtype, packed):
    table, ids = normal(count + 2, width).to(dtype), torch.arange(rows) * 37 % count

    def forward(ops, ids, x):
        return ops.embed(ids, table.float() if isinstance(ops, BatchOps) else table, offset=2, scale=1.5, plus=x)

    assert_twins(forward, Batch([rows]), ids, normal(rows, width), matrices=[table] * packed)


@pytest.mark.parametrize("wrong", [-1, 5, 2**40])
def test_an_id_outside_the_table_never_reaches_a_kernel(wrong):
    with pytest.raises(InputError, match="outside"):
        on_kernels(lambda ops, ids: ops.embed(ids, normal(5, 3)), Batch([2]), torch.tensor([0, wrong]))


@given(st.integers(1, 40), st.integers(3, 100), st.integers(1, 3), st.booleans())
def test_norm(rows, width, runs, centre):
    def forward(ops, x):
        return ops.norm(x, normal(width), normal(1, width)[0] if centre else None, 1e-3, centre)

    assert_twins(forward, Batch([rows]), normal(rows, width * runs) + 1)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 40), st.integers(1, 3))
def test_rotate(lengths, half, heads):
    rotation = Rotation(nn.rotary_frequencies(2 * half), 1.1)
    assert_twins(lambda ops, x: ops.rotate(x, rotation), Batch(lengths), normal(sum(lengths), 2 * half * heads))


@st.composite
def attention_layers(draw, causal):
    kv_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 7]))
    size = draw(st.integers(1, 140) | st.sampled_from([64, 128]))
    linear = draw(st.sampled_from([False, False, False, True]))
    mask = Mask(draw(causal), **({} if linear else draw(patterns)))
    heads = Heads(kv_heads * group, kv_heads, size, size**-0.5, mask, linear)
    bias = draw(
        st.sampled_from([None, ScoreBias(normal(heads.count, 21), True, 10), ScoreBias(normal(heads.count, 99), False)])
    )
    return heads, lambda ops, q, k, v: ops.attend("layer", heads, q, k, v, bias=bias)


def queries_keys_values(heads, rows):
    return normal(rows, (heads.count + 2 * heads.kv_count) * heads.size).split(
        [count * heads.size for count in (heads.count, heads.kv_count, heads.kv_count)], dim=1
    )


@given(attention_layers(st.booleans()), st.lists(st.integers(1, 210), min_size=1, max_size=3))
def test_attention(layer, lengths):
    heads, forward = layer
    assert_twins(forward, Batch(lengths), *queries_keys_values(heads, sum(lengths)))


@given(attention_layers(st.just(True)), st.lists(st.integers(1, 70), min_size=2, max_size=5), st.integers(1, 5))
def test_attention_through_the_cache_gives_the_same_bits_however_it_is_fed(layer, steps, threads):
    heads, forward = layer
    inputs, cache, sums = queries_keys_values(heads, sum(steps)), Cache(), [Sums()]
    sequence, neighbour, pieces = CachedSequence(cache), CachedSequence(cache), []
    for step, part in zip(steps, zip(*(x.split(steps) for x in inputs), strict=True), strict=True):
        neighbour.extend(40)
        batch = Batch([step], Context(cache, [sequence.extend(step)], sums))
        pieces.append(on_kernels(forward, batch, *part, threads=threads))
    np.testing.assert_array_equal(np.concatenate(pieces), on_kernels(forward, Batch([sum(steps)]), *inputs))


@given(st.lists(st.tuples(st.sampled_from(["extend", "fork", "truncate"]), st.integers(0, 99), st.integers(0, 40))))
def test_sequences_that_share_a_cache_keep_their_own_tokens(actions):
    cache, heads = Cache(), Heads(1, 1, 1, 1.0, Mask())
    sequences = [(CachedSequence(cache), [])]
    for step, (action, which, count) in enumerate(actions):
        sequence, tokens = sequences[which % len(sequences)]
        if action == "extend":
            slots = sequence.extend(count)[len(tokens) :]
            cache.storage("layer", heads)[0, slots] = step
            tokens += [step] * count
        elif action == "fork":
            sequences.append((sequence.fork(), list(tokens)))
        else:
            sequence.truncate(count)
            del tokens[count:]
    for sequence, tokens in sequences:
        assert cache.storage("layer", heads)[0, sequence.slots, 0, 0].tolist() == tokens
        sequence.release()
    assert cache.slots_in_use == 0


@given(st.integers(1, 3000), st.integers(1, 40), st.floats(0, 0.999))
def test_selection(count, wanted, share):
    scores = (normal(count) * 4).round(decimals=1).numpy()
    scores[1::7] = -np.inf
    order = np.argsort(-scores, kind="stable")
    assert select.best(scores, wanted).tolist() == [i for i in order[:wanted] if np.isfinite(scores[i])]
    assert select.log_sum_exp(scores) == pytest.approx(logsumexp(scores.astype(float)), abs=1e-5)
    weights = np.exp(scores - scores.max())
    floor, needed = select.nucleus_floor(weights, share), share * weights.sum()
    assert floor in weights
    assert weights[weights > floor].sum() - 1e-4 <= needed <= weights[weights >= floor].sum() + 1e-4


@given(st.integers(2, 9), st.integers(1, 300), st.integers(1, 20))
def test_selection_across_rows(count, width, wanted):
    rows, offsets = normal(count, width).numpy(), normal(count).double().numpy()
    assert select.log_sum_exps(rows, threads=2).tolist() == [select.log_sum_exp(row) for row in rows]
    sums = (rows + offsets[:, None]).ravel()
    places, found = select.best_of_rows(rows, offsets, wanted)
    assert places.tolist() == np.argsort(-sums, kind="stable")[:wanted].tolist()
    assert found.tolist() == sums[places].tolist()


def test_noise_depends_on_the_token_and_not_on_its_neighbours():
    everything = select.noise(np.arange(1000), 7, 0, 3)
    np.testing.assert_array_equal(select.noise(np.array([999, 5]), 7, 0, 3), everything[[999, 5]])
    for other in [(8, 0, 3), (7, 1, 3), (7, 0, 4), (7, 3, 0)]:
        assert abs(np.corrcoef(everything, select.noise(np.arange(1000), *other))[0, 1]) < 0.12


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system can't fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_its_own_threads(llama):
    expected = llama.generate("ab", max_new_tokens=5).token_ids

    def child():
        assert llama.generate("ab", max_new_tokens=5).token_ids == expected

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
