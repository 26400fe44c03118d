"""The decoding options against transformers, and the properties that users count on."""

import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from tiny import END, START, random_ids, reference_logits

import mirada
from mirada.decoding import TextStream
from mirada.engine import runner

MANY_ENDS = list(range(40, 70))  # so that random text ends soon


def slots_in_use(model):
    model._loaded.scheduler.batcher.prefixes.clear()  # an earlier chat's
    return model._loaded.runner.slots_in_use


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"repetition_penalty": 0.2, "no_repeat_ngram_size": 3},
        {"eos_token_id": MANY_ENDS, "min_new_tokens": 9},
        {"eos_token_id": MANY_ENDS, "min_length": 14},
        {"forced_bos_token_id": 7, "forced_eos_token_id": END},
        {"suppress_tokens": list(range(100)), "begin_suppress_tokens": list(range(200))},
        {"bad_words_ids": [[a, b] for a in range(0, 256, 4) for b in range(0, 256, 3)] + [[9]]},
        {"max_new_tokens": None, "max_length": 25},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
@pytest.mark.parametrize("beams", [1, 3])
def test_options_mean_what_they_do_in_transformers(saved, llama, options, beams):
    options = {"max_new_tokens": 14, "num_beams": beams, **options}
    for prompt in ([START], random_ids(6), random_ids(20, seed=1)):
        expected = saved("llama")[1].generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        assert llama.generate(prompt, **options).token_ids == expected


@given(
    st.integers(2, 6),
    st.sampled_from([-1.0, 0.0, 1.0, 2.0]),
    st.sampled_from([True, False, "never"]),
    st.booleans(),
    st.integers(0, 99),
)
def test_beam_search_returns_transformers_beams_and_scores(saved, llama, beams, penalty, early, renormalize, seed):
    prompt = random_ids(4, seed)
    options = {"num_beams": beams, "num_return_sequences": beams, "length_penalty": penalty, "early_stopping": early}
    options |= {"max_new_tokens": 12, "eos_token_id": MANY_ENDS, "pad_token_id": 262, "renormalize_logits": renormalize}
    options |= {"no_repeat_ngram_size": 1}
    theirs = saved("llama")[1].generate(
        torch.tensor([prompt]), return_dict_in_generate=True, output_scores=True, **options
    )
    del options["pad_token_id"]
    best = llama.generate(prompt, **options)
    ours = [best, *best.alternatives]
    assert [g.score for g in ours] == pytest.approx(theirs.sequences_scores.tolist(), rel=1e-4)
    assert [g.token_ids for g in ours] == [
        row[4 : 4 + len(g.token_ids)] for row, g in zip(theirs.sequences.tolist(), ours, strict=True)
    ]
    assert slots_in_use(llama) == 0


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"do_sample": True}, []),
        ({"temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 7}, [hf.TopKLogitsWarper(7)]),
        ({"top_p": 0.4}, [hf.TopPLogitsWarper(0.4)]),
        ({"min_p": 0.3}, [hf.MinPLogitsWarper(0.3)]),
        (
            {"temperature": 1.6, "top_k": 30, "top_p": 0.7},
            [hf.TemperatureLogitsWarper(1.6), hf.TopKLogitsWarper(30), hf.TopPLogitsWarper(0.7)],
        ),
    ],
)
def test_samples_follow_the_distribution(saved, llama, options, warpers):
    prompt = random_ids(5)
    logits = torch.from_numpy(reference_logits(saved("llama")[1], prompt)[-1:])
    probabilities = hf.LogitsProcessorList(warpers)(None, logits).double().softmax(-1)[0].numpy()
    draws = [llama.generate(prompt, max_new_tokens=1, num_return_sequences=100, seed=s, **options) for s in range(60)]
    counts = np.bincount([g.token_ids[0] for d in draws for g in (d, *d.alternatives)], minlength=tiny.VOCABULARY)
    assert not counts[probabilities == 0].any()
    expected, common = 6000 * probabilities, 6000 * probabilities >= 5
    pooled = [np.append(x[common], x[~common].sum() + 1e-9) for x in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-3


def test_seeds(llama):
    def texts(prompt, **options):
        return [tuple(g.token_ids) for g in llama.generate(prompt, max_new_tokens=10, do_sample=True, **options)]

    assert texts(["a"], seed=1) == texts(["bcd", "a"], seed=1)[1:] != texts(["a"], seed=2)
    torch.manual_seed(5)
    together = texts(["a", "a"])
    torch.manual_seed(5)
    assert together == texts(["a"]) + texts(["a"])
    assert together[0] != together[1]


def test_beam_sampling_varies_with_the_seed(llama):
    draws = [llama.generate("a", num_beams=3, top_k=20, max_new_tokens=6, seed=seed % 5) for seed in range(10)]
    assert draws[:5] == draws[5:]
    assert len(Counter(tuple(draw.token_ids) for draw in draws)) > 2


def test_extreme_sampling_options(llama):
    greedy = llama.generate("a", max_new_tokens=9)
    for options in ({"temperature": 0}, {"temperature": 1e-40}, {"top_p": 1e-4}, {"top_k": 1, "temperature": 1e30}):
        assert llama.generate("a", max_new_tokens=9, **options) == greedy
    assert llama.generate("a", max_new_tokens=9, temperature=5, do_sample=False) == greedy


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": -1},
        {"top_k": 2.5},
        {"min_p": 2},
        {"num_beams": 0},
        {"num_beams": 10**6},
        {"max_new_tokens": -1},
        {"max_length": 1},
        {"repetition_penalty": 0},
        {"num_return_sequences": 2},
        {"early_stopping": "soon"},
        {"forced_eos_token_id": 263},
        {"stop": ""},
        {"seed": "x"},
        {"temprature": 1},
    ],
    ids=str,
)
def test_an_option_out_of_range_is_named(llama, option):
    with pytest.raises(mirada.MiradaError, match=next(iter(option))):
        llama.generate("ab", **option)


@pytest.mark.parametrize("prompt", [None, 5, [1, 263], [-1], [1.5], ("a", "b"), "\ud800", [[1], [[2]]]], ids=ascii)
def test_a_bad_prompt_is_refused(llama, prompt):
    with pytest.raises(mirada.InputError):
        llama.generate(prompt)


def test_the_forms_of_a_prompt(llama):
    ids = llama.tokenizer.encode("héllo")
    expected = llama.generate("héllo", max_new_tokens=4)
    assert str(expected) == expected.text and expected.full_text == "héllo" + expected.text
    for one in (ids, np.array(ids), torch.tensor(ids)):
        assert llama.generate(one, max_new_tokens=4) == expected
    for many in ([ids, "héllo"], torch.tensor([ids, ids])):
        assert llama.generate(many, max_new_tokens=4) == [expected] * 2
    assert llama.generate([]) == []


@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.5}, {"num_beams": 4, "length_penalty": 2}, {"top_p": 0.9, "seed": 3}]
)
def test_a_prompt_gives_the_same_bits_alone_in_a_batch_and_on_any_threads(saved, llama, options, monkeypatch):
    prompts, options = ["The kettle", "x" * 170, "", *map(str, range(30))], {"max_new_tokens": 20, **options}
    alone = [llama.generate(prompt, **options) for prompt in prompts]
    monkeypatch.setattr(runner, "CHUNK_ROWS", 37)
    for threads in (1, 3):
        assert mirada.load(saved("llama")[0], threads=threads).generate(prompts, **options) == alone


def test_the_score_is_the_summed_log_probability(saved, llama):
    prompt = random_ids(3)
    result = llama.generate(prompt, max_new_tokens=7, temperature=0.7, seed=0)
    logits = torch.from_numpy(reference_logits(saved("llama")[1], prompt + result.token_ids))[2:-1]
    assert result.score == pytest.approx(logits.log_softmax(-1)[range(7), result.token_ids].sum().item(), abs=1e-4)


def test_an_empty_prompt_starts_from_the_start_token_or_is_refused(saved, llama, tmp_path):
    assert llama.generate([[]], max_new_tokens=3)[0].token_ids == llama.generate([START], max_new_tokens=3).token_ids
    folder = tiny.edited(saved("llama")[0], tmp_path, "generation_config.json", bos_token_id=None)
    with pytest.raises(mirada.MiradaError, match="no start token"):
        mirada.load(folder).generate([[]])


@pytest.mark.parametrize("beams", [1, 2])
def test_the_context_limit(llama, beams):
    result = llama.generate(random_ids(196), max_new_tokens=20, min_new_tokens=20, num_beams=beams)
    assert (len(result.token_ids), result.finish_reason) == (4, "length")
    assert len(llama.generate(random_ids(150), min_new_tokens=99, num_beams=beams).token_ids) == 50
    assert llama.generate(random_ids(200), num_beams=beams).finish_reason == "length"
    with pytest.raises(mirada.MiradaError, match=r"230 tokens.* 200"):
        llama.generate(random_ids(230))


def test_defaults_come_from_the_checkpoint(saved, llama, tmp_path):
    settings = {"do_sample": True, "top_k": 5, "max_new_tokens": 6}
    model = mirada.load(tiny.edited(saved("llama")[0], tmp_path, "generation_config.json", **settings))
    assert model.generate("a", seed=1) == llama.generate("a", seed=1, **settings)
    assert model.generate("a", do_sample=False, max_length=12) == llama.generate("a", max_new_tokens=10)
    with pytest.raises(mirada.MiradaError, match="typical_p"):
        mirada.load(tiny.edited(saved("llama")[0], tmp_path, "generation_config.json", typical_p=0.5)).generate("a")


def test_old_library_defaults_in_a_config_are_not_limits(saved, tmp_path):
    folder = tiny.edited(saved("llama")[0], tmp_path, max_length=20, top_k=50, num_beam_groups=1, typical_p=1.0)
    (folder / "generation_config.json").unlink()
    assert len(mirada.load(folder).generate("a", min_new_tokens=30).token_ids) >= 30


@given(st.text("ab 🍵鰻é", max_size=12), st.lists(st.text("ab 🍵", min_size=1, max_size=3), max_size=2))
def test_a_stream_never_takes_text_back_or_splits_a_character(llama, text, stops):
    stream, shown = TextStream.after(llama.tokenizer.encode("🍵🍵a"), llama.tokenizer.decode, tuple(stops)), ""
    for token in llama.tokenizer.encode(text):
        if (stream := stream.push(token)).stopped:
            break
        assert stream.settled().startswith(shown)
        shown = stream.settled()
    ends = [end for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)]
    cut = min(text.find(stop) for stop in stops if stop in text[: ends[0]]) if ends else None
    assert stream.final() == text[:cut] and stream.final().startswith(shown)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "seed": 1}])
def test_stop_texts_streamed_or_not(llama, options):
    options = {"max_new_tokens": 30, "suppress_tokens": list(range(94, 263)), **options}
    whole = llama.generate("a", **options).text
    for stop in (whole[10:13], whole[-2:] + "never"):
        result, stream = llama.generate("a", stop=stop, **options), llama.stream("a", stop=stop, **options)
        assert "".join(stream) == result.text and stream.result == result and stop not in result.text
        if "num_beams" not in options:
            assert (result.text, result.finish_reason) == (whole.split(stop)[0], "stop" if stop in whole else "length")


def test_an_abandoned_stream_frees_its_cache_and_blocks_nobody(llama):
    stream = llama.stream("abc", min_new_tokens=50)
    next(stream)
    assert slots_in_use(llama) and stream.result is None
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(llama.generate, "a", max_new_tokens=2).result(30).token_ids
    del stream
    gc.collect()
    assert slots_in_use(llama) == 0


def test_eight_threads_share_one_model(saved):
    model = mirada.load(saved("llama")[0])

    def job(n):
        task = model.chat if n % 3 == 0 else model.generate
        return task("x" * n, max_new_tokens=25, num_beams=1 + n % 2, do_sample=n % 4 == 0, seed=n)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(job, range(48))) == [job(n) for n in range(48)]


def test_a_chat_has_one_start_token_and_reads_only_the_new_turn(saved, llama, monkeypatch):
    model, options = mirada.load(saved("llama")[0]), {"max_new_tokens": 8, "suppress_tokens": list(range(94, 263))}
    messages, fed, step = [{"role": "user", "content": "hi"}], [], model._loaded.runner.step
    monkeypatch.setattr(model._loaded.runner, "step", lambda feeds, **hooks: fed.append(feeds[0].tokens) or step(feeds))
    reply = model.chat(messages, **options)
    assert fed[0].tolist().count(START) == 1
    messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "more"}]
    fed.clear()
    second = "".join(model.stream(messages, **options))
    assert model.tokenizer.decode(fed[0]).endswith("user: moreassistant: ") and len(fed[0]) < 30
    assert second == llama.chat([messages, messages[:1]], **options)[0].text


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{% if %}", "{{ raise_exception('No.') }}"])
def test_a_template_that_fails_gives_a_plain_error(saved, tmp_path, template):
    model = mirada.load(tiny.edited(saved("llama")[0], tmp_path, "tokenizer_config.json", chat_template=template))
    with pytest.raises(mirada.MiradaError, match="chat template"):
        model.chat("hi")


def test_perplexity_scores_every_token_once(saved, llama):
    reference, ids = saved("llama")[1], torch.tensor(random_ids(350))

    def losses(start, end, skip):
        logits = torch.from_numpy(reference_logits(reference, ids[start:end].tolist()))
        return torch.nn.functional.cross_entropy(logits[:-1], ids[start + 1 : end], reduction="none")[skip:]

    assert llama.perplexity(ids[:200]) == pytest.approx(losses(0, 200, 0).mean().exp().item(), rel=1e-4)
    windows = torch.cat([losses(0, 200, 0), losses(100, 300, 99), losses(200, 350, 99)])
    assert len(windows) == 349
    assert llama.perplexity(ids) == pytest.approx(windows.mean().exp().item(), rel=1e-4)
    with pytest.raises(mirada.MiradaError, match="at least 2"):
        llama.perplexity("")
