"""A family is a function from config.json to a `Design`: a network made of `mirada.nn`, and its weight names."""

from collections.abc import Callable

from mirada.checkpoints.config import Config
from mirada.checkpoints.families import bart, bert, detr, esm, falcon, gpt2, llama, recurrent, t5, vit
from mirada.checkpoints.families.design import Design
from mirada.errors import CheckpointError

READERS: dict[str, Callable[[Config], Design]] = {
    "gpt2": gpt2.read,
    "llama": llama.read_llama,
    "mistral": llama.read_mistral,
    "qwen2": llama.read_qwen2,
    "qwen3": llama.read_qwen3,
    "falcon": falcon.read,
    "RefinedWeb": falcon.read_refined_web,
    "RefinedWebModel": falcon.read_refined_web,
    "bert": bert.read_bert,
    "distilbert": bert.read_distilbert,
    "roberta": bert.read_roberta,
    "xlm-roberta": bert.read_roberta,
    "esm": esm.read,
    "vit": vit.read_vit,
    "dinov2": vit.read_dinov2,
    "t5": t5.read,
    "mt5": t5.read,
    "bart": bart.read_bart,
    "marian": bart.read_marian,
    "detr": detr.read,
    recurrent.RECURRENT: recurrent.read,
}


def reader_for(config: Config) -> Callable[[Config], Design]:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in READERS:
        raise CheckpointError(f"Mirada doesn't implement the model_type {model_type!r}; it has {', '.join(READERS)}")
    config.only(quantization_config=None, quantization=None, pruned_heads={})
    return READERS[model_type]
