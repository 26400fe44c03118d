"""Tiny random checkpoints, made by transformers, with sizes that fit no vector or panel."""

import json
import shutil

import numpy as np
import tokenizers
import torch
import transformers as hf

VOCABULARY = 263
START, END = 256, 257
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant: "

IDS = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END}
GPT2 = {**IDS, "n_embd": 42, "n_head": 3, "n_layer": 2, "n_positions": 200}
COMMON = {**IDS, "hidden_size": 60, "num_attention_heads": 6, "num_hidden_layers": 2, "max_position_embeddings": 200}
LLAMA = {**COMMON, "intermediate_size": 77, "num_key_value_heads": 2}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 50}


def rope(kind, **settings):
    return hf.LlamaForCausalLM, {**LLAMA, "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


DECODERS = {
    "gpt2": (hf.GPT2LMHeadModel, GPT2),
    "gpt2-variant": (
        hf.GPT2LMHeadModel,
        {
            **GPT2,
            "n_inner": 65,
            "activation_function": "relu",
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
        },
    ),
    "llama": (hf.LlamaForCausalLM, LLAMA),
    "llama-biased": (
        hf.LlamaForCausalLM,
        {**LLAMA, "attention_bias": True, "mlp_bias": True, "head_dim": 82, "tie_word_embeddings": True},
    ),
    "llama-linear": rope("linear", factor=3.0),
    "llama-dynamic": rope("dynamic", factor=2.0),
    "llama-llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH),
    "llama-yarn": rope("yarn", **STRETCH),
    "llama-yarn-variant": rope("yarn", mscale=2.0, mscale_all_dim=0.7, beta_fast=4, truncate=False, **STRETCH),
    "llama-longrope": rope(
        "longrope", short_factor=[1, 1.5, 2, 2.5, 3], long_factor=[4.0] * 5, original_max_position_embeddings=160
    ),
    "mistral": (hf.MistralForCausalLM, {**LLAMA, "sliding_window": 70}),
    "qwen2": (hf.Qwen2ForCausalLM, {**LLAMA, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": (hf.Qwen3ForCausalLM, {**LLAMA, "head_dim": 18, "tie_word_embeddings": True}),
    "falcon": (hf.FalconForCausalLM, COMMON),
    "falcon-grouped": (hf.FalconForCausalLM, {**COMMON, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-one-norm": (
        hf.FalconForCausalLM,
        {**COMMON, "new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1},
    ),
    "falcon-alibi": (
        hf.FalconForCausalLM,
        {**COMMON, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    ),
}
MODELS = {**DECODERS}


def save(name, folder):
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    with torch.no_grad():  # transformers starts biases at 0 and norms at 1, which would hide mistakes
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def save_tokenizer(folder):
    """One token for each byte, and a start token that the tokenizer adds and the chat template writes too."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<mask>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B:1", [("<s>", START), ("</s>", END)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    settings = {"tokenizer_class": "TokenizersBackend", "chat_template": TEMPLATE, **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edited(source, target, file="config.json", without=(), **changes):
    """A copy of a checkpoint with other settings."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    settings = json.loads((target / file).read_text()) | changes
    (target / file).write_text(json.dumps({key: value for key, value in settings.items() if key not in without}))
    return target


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 256, count).tolist()


def reference_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def assert_close(ours, theirs, atol=1e-4):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol + 1e-5 * np.abs(theirs).max())
