"""Naming a GGUF file: on a small Hub on this machine, and when the file is damaged or is not one that Mirada runs."""

import contextlib
import re
import struct

import numpy as np
import pytest
import tiny
from gguf_files import converted, quantised, vocabulary, write
from huggingface_hub import hf_hub_download
from test_gguf import IDS, WIDE, tiny_model
from test_hub import NAME, site  # noqa: F401 (a fixture)

import mirada
from mirada.checkpoints.gguf.file_names import labels, matching


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    settings, tensors = converted(tiny_model("llama", tmp_path_factory.mktemp("llama"), **WIDE))
    return settings, quantised(tensors, "Q8_0")


@pytest.fixture(scope="module")
def embedder(llama, tmp_path_factory):
    """What `site` serves."""
    folder = tmp_path_factory.mktemp("repository")
    (folder / "Q8_0").mkdir()
    write(folder / "Tea-1B.Q4_K_M.gguf", *llama)
    write(folder / "Q8_0" / "Tea-1B-Q8_0.gguf", *llama, most_tensors=12)
    for other in ("Tea-1B.Q4_K_S.gguf", "Tea-1B-UD-Q4_K_M.gguf", "mmproj-Q8_0.gguf"):
        (folder / other).write_text(other)
    return folder


def refused(name, *causes):
    with pytest.raises(mirada.MiradaError) as caught:
        mirada.load(name).generate("Tea", max_new_tokens=2)
    assert all(cause in str(caught.value) for cause in causes), caught.value


def fetched(site):  # noqa: F811
    return sorted({path.split("/", 5)[5] for path in site.asked if "/resolve/" in path})


def test_only_the_named_file_is_fetched_and_then_needs_no_network(site):  # noqa: F811
    logits = mirada.load(f"{NAME}:q4_k_m").logits(IDS)
    assert fetched(site) == ["Tea-1B.Q4_K_M.gguf"]
    site.asked.clear()
    assert np.array_equal(mirada.load(f"{NAME}:Q8_0").logits(IDS), logits)
    assert fetched(site) == [f"Q8_0/Tea-1B-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    site.asked.clear()
    for label in ("Q4_K_M", "Q8_0", "Tea-1B.Q4_K_M.gguf"):
        assert np.array_equal(mirada.load(f"{NAME}:{label}").logits(IDS), logits)
    assert np.array_equal(mirada.load(f"hf.co/{NAME}:Q8_0").logits(IDS), logits)
    assert not site.asked
    site.close()
    refused(f"{NAME}:Q4_K_S", "check the network")


def test_a_file_that_another_program_fetched_loads_offline(site):  # noqa: F811
    hf_hub_download(NAME, "Tea-1B.Q4_K_M.gguf")
    site.close()
    assert mirada.load(f"{NAME}:Q4_K_M").name == f"{NAME}:Q4_K_M"


def test_a_wrong_name_gets_the_choices(site):  # noqa: F811
    refused(f"{NAME}:Q4_K", "no Q4_K file", "Q4_K_M, Q4_K_S, Q8_0, UD-Q4_K_M")
    refused(NAME, f"as in {NAME}:Q4_K_M")
    refused(site.folder, "Tea-1B-UD-Q4_K_M.gguf")
    refused(f"{NAME}:1B", "several")
    refused("other/model:Q8_0", "neither a folder nor a model")
    refused("smollm2:135m", "ollama show --modelfile")
    assert not fetched(site)


@pytest.mark.parametrize(
    "label, files, chosen",
    [
        ("F16", ["m-BF16.gguf", "m-f16.gguf", "mmproj-F16.gguf"], [1]),
        ("Q4_0", ["m-Q4_0_4_4.gguf", "m-Q4_0.gguf", "m-IQ4_0.gguf"], [1]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"], [0]),
        ("Q4_K_M", ["m-Q4_K_M-imatrix.gguf", "m.imatrix.gguf"], [0]),
        ("Q4_K_M", ["m_q4_k_m.gguf", "q4_k_m.txt"], [0]),
        ("Q8_0", ["a-Q8_0.gguf", "b-Q8_0.gguf"], [0, 1]),
    ],
)
def test_labels(label, files, chosen):
    assert matching(files, label) == [files[number] for number in chosen]
    assert all(matching(files, each) for each in labels(files))


TOKENS = [f"t{number}" for number in range(tiny.VOCABULARY)]


@pytest.mark.parametrize(
    "settings, tensors, cause",
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"general.type": "adapter"}, {}, "no model, but 'adapter'"),
        ({"llama.block_count": None}, {}, "block_count is missing"),
        ({"llama.block_count": 3}, {}, "lacks the tensor blk.2."),
        ({"llama.block_count": 1}, {}, "has a tensor 'blk.1."),
        ({"llama.attention.head_count": "4"}, {}, "attention.head_count is '4'"),
        ({"llama.attention.head_count_kv": 4}, {}, "attn_k.weight is [32, 64], but"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "clamp_kqv to 8.0"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count to 8"),
        ({"llama.rope.scaling.type": "cubic"}, {}, "'cubic'"),
        (vocabulary(pre="chameleon"), {}, "pre-tokenizer 'chameleon'"),
        (vocabulary(pre=None), {}, "too old"),
        (vocabulary(model="rwkv"), {}, "tokenizer 'rwkv'"),
        (vocabulary(merges=["a b"]), {}, "merge 'a b'"),
        (vocabulary(token_type=[1]), {}, "1 entries for 263"),
        (vocabulary(tokens=[*TOKENS[1:], "t5"]), {}, "twice"),
        ({}, {"output.bias": np.ones(263, np.float32)}, "'output.bias'"),
        ({}, {"output_norm.weight": np.ones(64, np.int32)}, "type I32"),
        ({}, {"output_norm.weight": np.full(64, np.nan, np.float32)}, "not finite"),
        ({}, {"output.weight": ("Q8_0", np.full((263, 68), 255, np.uint8))}, "not finite"),
        ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "8 numbers above 0"),
    ],
)
def test_refusals_name_the_cause(llama, settings, tensors, cause, tmp_path):
    refused(write(tmp_path / "a.gguf", llama[0] | settings, llama[1] | tensors), cause)


def test_files_that_are_cut_foreign_or_changed(llama, tmp_path):
    file = write(tmp_path / "a.gguf", *llama)
    data, model = file.read_bytes(), mirada.load(file)
    for content, cause in [
        (b"", "not a GGUF file"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (data[:3000], "cut short"),
        (data[:-40], f"has {len(data) - 40:,} bytes of"),
        (b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (b"GGUF\1\0\0\0" + data[8:], "version 1"),
        (data[:8] + struct.pack("<Q", 2**60) + data[16:], "a list of"),
    ]:
        file.write_bytes(content)
        refused(file, "a.gguf", cause)
    refused(tmp_path / "b.gguf", "no file")
    assert np.isfinite(model.logits(IDS)).all()  # nothing of it stays mapped


def mutations(data, count, seed):
    """Of the header, mostly at the numbers that follow a name."""
    generator, end = np.random.default_rng(seed), data.rindex(b".weight") + 40
    places = [found.end() for found in re.finditer(rb"[a-z_]+\.[a-z_.0-9]+", data[:end])]
    for _ in range(count):
        damaged = bytearray(data)
        for _ in range(generator.integers(1, 3)):
            at = (
                generator.choice(places) + 4 * generator.integers(6)
                if generator.random() < 0.7
                else generator.integers(end)
            )
            number = generator.choice([0, 1, 2, 3, 6, 8, 9, 12, 32, 255, 2**16, 2**24, 2**31, 2**32 - 1])
            new = (
                struct.pack("<I", number)
                if generator.random() < 0.6
                else bytes([data[at] ^ 1 << generator.integers(8)])
            )
            damaged[at : at + len(new)] = new
        yield damaged


def test_any_damage_to_the_header_is_refused_or_harmless(llama, tmp_path):
    file, loaded = write(tmp_path / "a.gguf", *llama), 0
    for damaged in mutations(file.read_bytes(), 300, seed=0):
        file.write_bytes(damaged)
        with contextlib.suppress(mirada.MiradaError):
            mirada.load(file).generate("Tea", max_new_tokens=2)
            loaded += 1
    assert 0 < loaded < 100
