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
from mirada.backends.batch import FULL, RECURRENT, Batch, Paged, Window, cache_kind
from mirada.backends.lowering import ProgramBuilder
from mirada.backends.paged_attention import PagedAttention
from mirada.backends.pool import Pool
from mirada.backends.pytorch import ACTIVATION_LAYERS as ACTIVATIONS
from mirada.backends.pytorch import TorchOperations
from mirada.efficient_attention import AttentionConfig, Mask, ScoreBias
from mirada.engine.cache import FullCache, SequenceCache, WindowCache
from mirada.kernels import read_ahead, select
from mirada.kernels.formats import FloatMatrix, Int8Matrix, Packer
from mirada.kernels.program import Variable
from mirada.kernels.thread_pool import thread_pool

GUARD = 64
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


def guarded(shape):
    """An array between two runs of NaN: a read past its ends spoils the result, and a write shows."""
    memory = np.full(int(np.prod(shape)) + 2 * GUARD, np.nan, np.float32)
    return memory[GUARD:-GUARD].reshape(shape), memory


def on_kernels(forward, batch, *inputs, matrices=(), threads=2, int8=False, **options):
    arrays = [x.numpy() for x in inputs]
    for number, array in enumerate(arrays):
        if array.ndim == 2:
            arrays[number] = guarded(array.shape)[0]
            arrays[number][:] = array
    packed = {matrix: (Int8Matrix if int8 else FloatMatrix).pack(matrix, Packer()) for matrix in matrices}
    options |= {"cached": batch.starts is not None, "threads": threads}
    ops = ProgramBuilder(packed.get, lambda table: packed.get(table, table), **options)
    output = forward(ops, *(ops.input(number, sum(array.shape[1:])) for number, array in enumerate(arrays)))
    result, memory = guarded((batch.rows, output.width))
    output.home = Variable(lambda _: result)
    ops.finish([output]).run(thread_pool(threads), arrays, batch)
    assert np.isnan(memory[:GUARD]).all() and np.isnan(memory[-GUARD:]).all()
    return result


def assert_twins(forward, batch, *inputs, **options):
    ours = on_kernels(forward, batch, *inputs, **options)
    np.testing.assert_allclose(
        ours, forward(TorchOperations(PagedAttention(batch, "cpu")), *inputs).numpy(), rtol=2e-5, atol=2e-5
    )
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
        matrix = weight.float() if isinstance(ops, TorchOperations) else weight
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
        return ops.embed(ids, table.float() if isinstance(ops, TorchOperations) else table, scale=1.5, plus=x)

    assert_twins(forward, Batch([rows]), ids, normal(rows, width), matrices=[table] * packed)


@pytest.mark.parametrize("wrong", [-1, 5, 2**40])
def test_an_id_outside_the_table_never_reaches_a_kernel(wrong):
    with pytest.raises(InputError, match="outside"):
        on_kernels(lambda ops, ids: ops.embed(ids, normal(5, 3)), Batch([2]), torch.tensor([0, wrong]))


@given(st.integers(1, 40), st.integers(3, 100), st.integers(1, 3), st.booleans())
def test_norm(rows, width, runs, centre):
    def forward(ops, x):
        return ops.norm(x, normal(width), 1e-3, centre, normal(1, width)[0] if centre else None)

    assert_twins(forward, Batch([rows]), normal(rows, width * runs) + 1)


@given(st.integers(1, 40), st.integers(1, 100), st.sampled_from([None, *ACTIVATIONS]), st.booleans())
def test_elementwise(rows, width, activation, by_row):
    def forward(ops, x, other, factors):
        times = other if by_row else normal(width)
        return ops.elementwise(x, activation=activation, scale=1.5, factors=factors, times=times, plus=other)

    assert_twins(forward, Batch([rows]), *normal(rows, 2 * width).split(width, 1), normal(rows, 1))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 40), st.integers(1, 3))
def test_rotate(lengths, half, heads):
    rotation = nn.RotaryPositions(2 * half, magnitude=1.1)
    assert_twins(lambda ops, x: ops.rotate(x, rotation), Batch(lengths), normal(sum(lengths), 2 * half * heads))


@st.composite
def attention_layers(draw, causal):
    kv_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 7]))
    size = draw(st.integers(1, 140) | st.sampled_from([64, 128]))
    linear = draw(st.sampled_from([False, False, False, True]))
    mask = Mask(draw(causal), **({} if linear else draw(patterns)))
    softcap = None if linear else draw(st.sampled_from([None, None, 0.7, 5000.0]))
    config = AttentionConfig(kv_heads * group, kv_heads, size, size**-0.5, mask, linear, softcap)
    bias = draw(
        st.sampled_from(
            [None, ScoreBias(normal(config.heads, 21), True, 10), ScoreBias(normal(config.heads, 99), False)]
        )
    )
    return config, lambda ops, q, k, v: ops.attend("layer", config, q, k, v, bias=bias)


def queries_keys_values(config, rows):
    return normal(rows, (config.heads + 2 * config.kv_heads) * config.head_size).split(
        [count * config.head_size for count in (config.heads, config.kv_heads, config.kv_heads)], dim=1
    )


@given(attention_layers(st.booleans()), st.lists(st.integers(1, 210), min_size=1, max_size=3))
def test_attention(layer, lengths):
    config, forward = layer
    assert_twins(forward, Batch(lengths), *queries_keys_values(config, sum(lengths)))


@given(attention_layers(st.just(True)), st.lists(st.integers(1, 70), min_size=2, max_size=5), st.integers(1, 5))
def test_attention_through_the_cache_gives_the_same_bits_however_it_is_fed(layer, steps, threads):
    config, forward = layer
    inputs, kind, pool = queries_keys_values(config, sum(steps)), cache_kind(config), Pool()
    sequence, neighbour, pieces = SequenceCache(), FullCache(pool), []
    for step, part in zip(steps, zip(*(x.split(steps) for x in inputs), strict=True), strict=True):
        neighbour.extend(40)
        sequence.extend(step, {kind: pool})
        cache = sequence.caches[kind]
        paged = {} if kind == RECURRENT else {kind: Paged(pool, [cache.slots])}
        batch = Batch([step], [sequence.length - step], paged, [] if paged else [cache.update])
        pieces.append(on_kernels(forward, batch, *part, threads=threads))
    np.testing.assert_array_equal(np.concatenate(pieces), on_kernels(forward, Batch([sum(steps)]), *inputs))


few_or_many_rows = st.lists(st.integers(1, 12) | st.integers(1, 150), min_size=1, max_size=4)


@given(st.sampled_from([1, 7, 16, 40, 64, 80, 128]), few_or_many_rows, st.integers(-9, 5))
def test_a_16_bit_cache_rounds_keys_and_values_and_nothing_else(size, steps, power):
    config, pool, sequence = AttentionConfig(4, 2, size, 0.3, Mask(causal=True)), Pool(), SequenceCache()
    q, k, v = queries_keys_values(config, sum(steps))
    v, pieces = v * 10.0**power, []

    def forward(ops, *qkv):
        return ops.attend("layer", config, *qkv)

    for step, part in zip(steps, zip(*(x.split(steps) for x in (q, k, v)), strict=True), strict=True):
        sequence.extend(step, {FULL: pool})
        batch = Batch([step], [sequence.length - step], {FULL: Paged(pool, [sequence.caches[FULL].slots])})
        pieces.append(on_kernels(forward, batch, *part, quantised=True))
    rounded = (x.clamp(-65504, 65504).half().float() for x in (k, v))
    np.testing.assert_array_equal(np.concatenate(pieces), on_kernels(forward, Batch([sum(steps)]), q, *rounded))
    assert pool.nbytes == pool.capacity * 2 * 2 * size * 2


@pytest.mark.parametrize("wrong", [-1, 257, 2**40])
@pytest.mark.parametrize("place", [0, 2])
def test_a_slot_outside_the_cache_never_reaches_a_kernel(wrong, place):
    config, cache = AttentionConfig(1, 1, 4, 1.0, Mask(causal=True)), FullCache(Pool())
    cache.extend(3)
    cache.slots[place] = wrong
    batch = Batch([1], [2], {FULL: Paged(cache.pool, [cache.slots])})
    with pytest.raises(InputError, match="slot is outside"):
        on_kernels(lambda ops, *qkv: ops.attend("layer", config, *qkv), batch, *queries_keys_values(config, 1))


ACTIONS = st.sampled_from(["extend", "extend", "fork", "truncate", "shrink"])


@given(st.sampled_from([None, Window(5, 0), Window(20, 3)]), st.lists(st.tuples(ACTIONS, *[st.integers(0, 99)] * 2)))
def test_sequences_that_share_a_pool_keep_the_tokens_that_they_can_see(window, actions):
    pool, config = Pool(), AttentionConfig(1, 1, 1, 1.0, Mask())
    pool._spare_bytes = 0
    sequences = [(WindowCache(pool, window) if window else FullCache(pool), [])]
    for step, (action, which, count) in enumerate(actions, 1):
        cache, tokens = sequences[which % len(sequences)]
        if action == "extend":
            cache.extend(count)
            pool.storage("layer", config)[0, cache.slots[len(tokens) :]] = step
            tokens += [step] * count
        elif action == "fork":
            sequences.append((cache.fork(), list(tokens)))
        elif action == "shrink":
            pool.shrink()
        else:
            cache.truncate(length := cache.restorable(max(0, len(tokens) - count)))
            del tokens[length:]
    for cache, tokens in sequences:
        held = pool.storage("layer", config)[0, cache.slots, 0, 0].tolist()
        seen = [
            n for n in range(len(tokens)) if not window or n < window.global_tokens or n > len(tokens) - window.size
        ]
        assert len(held) == len(tokens) and [held[n] for n in seen] == [tokens[n] for n in seen]
        cache.truncate(0)
    assert pool.slots_in_use == 0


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
@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=2, max_size=4), st.integers(1, 5))
def test_a_thread_reads_ahead_from_the_first_panel_that_it_will_be_dealt(counts, threads):
    phases = [[torch.empty(4, count, 10, 16) for count in phase] for phase in counts]
    for planned, following in zip(read_ahead.plan(phases, threads), phases[1:], strict=False):
        panels = [(matrix, panel) for matrix in following for panel in range(matrix.shape[1])]
        for thread, (start, end, plane) in enumerate(planned):
            matrix, panel = panels[len(panels) * thread // threads]
            assert (start, start + plane) == (matrix[0, panel].data_ptr(), matrix[1, panel].data_ptr())
            assert start < end <= matrix[1].data_ptr()


def test_a_forked_child_gets_its_own_threads(llama):
    expected = llama.generate("ab", max_new_tokens=5).token_ids

    def child():
        assert llama.generate("ab", max_new_tokens=5).token_ids == expected

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
