"""Every encoder and encoder-decoder family against transformers, on the kernels and on PyTorch."""

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from PIL import Image
from tiny import END, MASK, START, assert_close, random_ids

import mirada
from mirada.inputs.images import Preprocessor

TEXT_READERS = [*tiny.ENCODERS, *tiny.REREADERS]
PATHS = ("kernels", "PyTorch")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def scores(output):
    """What transformers gives under a name for each head."""
    if "start_logits" in output:
        return torch.stack([output.start_logits, output.end_logits], -1).numpy()
    return next(output[key] for key in ("logits", "prediction_logits", "last_hidden_state") if key in output).numpy()


def padded(sequences, padding):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True, padding_value=padding)
    return ids, (torch.arange(ids.shape[1]) < torch.tensor(list(map(len, sequences)))[:, None]).long()


def random_pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", TEXT_READERS)
def test_text_encoders_match_on_both_paths(saved, name):
    folder, reference = saved(name)
    model, pair = mirada.load(folder), ("Who came?", "Nobody, señor.")
    long, short = [START, *random_ids(70), MASK, 9, MASK, END], [START, MASK, *random_ids(5, seed=1), END]
    typed = {}
    if name.startswith("bert"):
        typed["token_type_ids"] = torch.tensor([[0] * 11 + [1] * 16])
    expected = [(ids, scores(reference(torch.tensor([ids])))[0]) for ids in (long, short)]
    expected.append((pair, scores(reference(torch.tensor([model.tokenizer.encode(pair)]), **typed))[0]))
    ids, mask = padded([long, short], reference.config.pad_token_id)
    for path in PATHS:
        assert path in repr(model)
        for inputs, theirs in expected:
            assert_close(model.logits(inputs), np.atleast_2d(theirs))
        for ours, (_, theirs) in zip(model.network(ids, mask).numpy(), expected, strict=False):
            assert_close(ours[: len(theirs)], theirs)


def test_a_pretrained_bert_has_both_heads(saved):
    folder, reference = saved("bert-pretraining")
    model = mirada.load(folder)
    ids, types = torch.tensor([model.tokenizer.encode(("ab", "cde"))]), torch.tensor([[0] * 4 + [1] * 4])
    expected = reference(ids, token_type_ids=types).seq_relationship_logits.softmax(-1)[0, 0]
    assert model.next_sentence("ab", "cde") == pytest.approx(float(expected), abs=1e-5)
    assert {"fill_mask", "next_sentence"} <= set(model.info()["tasks"])


@pytest.mark.parametrize("name", tiny.ENCODER_DECODERS)
def test_encoder_decoders_match_on_both_paths(saved, name):
    folder, reference = saved(name)
    model, sources = mirada.load(folder), [random_ids(70), random_ids(5, seed=1)]
    target = torch.tensor([[reference.config.decoder_start_token_id, *random_ids(40, seed=2)]])
    expected = [scores(reference(torch.tensor([ids]), decoder_input_ids=target))[0] for ids in sources]
    searches = [{"max_new_tokens": 9}, {"max_new_tokens": 9, "num_beams": 3, "no_repeat_ngram_size": 2}]
    tokens = [[reference.generate(torch.tensor([ids]), **s)[0, 1:].tolist() for ids in sources] for s in searches]
    ids, mask = padded(sources, reference.config.pad_token_id)
    for path in PATHS:
        assert path in repr(model)
        assert_close(np.stack([model.logits(source, target[0]) for source in sources]), np.stack(expected))
        assert [[each.token_ids for each in model.generate(sources, **search)] for search in searches] == tokens
        assert_close(model.network(ids, target.expand(2, -1), mask).numpy(), np.stack(expected))


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("name", ["mt5", "marian", "marian-separate"])
def test_text_goes_in_and_out_through_sentencepiece(saved, name):
    folder, reference = saved(name)
    text, tokenizer = "el niño bebe café.", hf.AutoTokenizer.from_pretrained(folder)
    options = {"max_new_tokens": 12, "no_repeat_ngram_size": 1}
    expected = reference.generate(**tokenizer(text, return_tensors="pt"), **options)[0, 1:].tolist()
    result = mirada.load(folder).generate(text, **options)
    assert result.token_ids == expected
    assert result.text == tokenizer.decode([n for n in expected if name != "mt5" or n < 120], skip_special_tokens=True)


@pytest.mark.parametrize("name", tiny.PICTURE_ENCODERS)
def test_picture_encoders_match_on_both_paths(saved, name):
    folder, reference = saved(name)
    model, pictures = mirada.load(folder), [random_pixels(2, 3, 35, 35), random_pixels(2, 3, 28, 49)]
    stretch = {"interpolate_pos_encoding": True} if name.startswith("vit") else {}
    expected = [scores(reference(pixels, **stretch)) for pixels in pictures]
    for path in PATHS:
        assert path in repr(model)
        for pixels, theirs in zip(pictures, expected, strict=True):
            assert_close(model.logits(pixels[0]), np.atleast_2d(theirs[0]))
        for pixels, theirs in zip(pictures, expected, strict=True):
            assert_close(model.network(pixels).numpy(), theirs)


def test_detr_matches_on_both_paths(saved):
    folder, reference = saved("detr")
    model, pixels = mirada.load(folder), random_pixels(2, 3, 67, 101)
    expected = reference(pixels)
    centres, extents = expected.pred_boxes[0, expected.logits[0].softmax(-1)[:, :-1].amax(-1).argmax()].split(2)
    best_box = torch.cat([centres - extents / 2, centres + extents / 2]).clip(0, 1) * torch.tensor([101, 67] * 2)
    for path in PATHS:
        assert path in repr(model)
        assert_close(model.logits(pixels[0]), expected.logits[0].numpy())
        assert_close(np.array(model.detect(pixels[0], threshold=0)[0].box), best_box.numpy(), atol=0.01)
        for ours, theirs in zip(model.network(pixels), (expected.logits, expected.pred_boxes), strict=True):
            assert_close(ours.numpy(), theirs.numpy())


@pytest.mark.parametrize("size", [(97, 41), (41, 97), (50, 50), (300, 9)])
@pytest.mark.parametrize(
    ("model_type", "processor", "settings"),
    [
        ("vit", "ViTImageProcessorPil", {"size": {"height": 21, "width": 35}}),
        ("dinov2", "BitImageProcessorPil", {"size": {"shortest_edge": 35}, "crop_size": {"height": 28, "width": 28}}),
        ("detr", "DetrImageProcessorPil", {"size": {"shortest_edge": 50, "longest_edge": 100}}),
    ],
)
def test_pictures_are_prepared_as_in_transformers(model_type, processor, settings, size):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    theirs = getattr(hf, processor)(**settings)
    expected = theirs(picture, return_tensors="pt").pixel_values[0].numpy()
    assert_close(Preprocessor(theirs.to_dict(), model_type, None)(picture), expected, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in tiny.MODELS if name not in tiny.DECODERS])
def test_both_libraries_load_what_we_save(saved, name, tmp_path):
    folder, reference = saved(name)
    model = mirada.load(folder)
    model.save(tmp_path / "out")
    again, report = type(reference).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    theirs = again.state_dict()
    assert [key for key, tensor in reference.state_dict().items() if not torch.equal(theirs[key], tensor)] == []
    inputs = random_pixels(3, 35, 35) if reference.main_input_name == "pixel_values" else [*random_ids(20), END]
    np.testing.assert_array_equal(mirada.load(tmp_path / "out").logits(inputs), model.logits(inputs))
    if name in tiny.ENCODER_DECODERS:  # whose output scale is a setting, and not a tensor
        start = torch.tensor([[reference.config.decoder_start_token_id]])
        assert_close(model.logits(inputs), scores(again(torch.tensor([inputs]), decoder_input_ids=start))[0])


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "is_decoder", True),
        ("bert", "architectures", ["BertForMultipleChoice"]),
        ("t5", "architectures", ["T5EncoderModel"]),
        ("esm", "position_embedding_type", "absolute"),
        ("t5", "feed_forward_proj", "gated-mish"),
        ("bart", "normalize_before", True),
        ("detr", "dilation", True),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(saved, name, setting, value, tmp_path):
    with pytest.raises(mirada.CheckpointError, match=value[0] if setting == "architectures" else setting):
        mirada.load(tiny.edited(saved(name)[0], tmp_path, **{setting: value}))
