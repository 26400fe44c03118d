"""An objective turns a task's data into samples, and samples into a loss. `base` says how."""

from mirada.training.objectives.base import Objective
from mirada.training.objectives.chat import Chat
from mirada.training.objectives.classify import Classify
from mirada.training.objectives.embed import Embed
from mirada.training.objectives.labelling import Answer, Entities, Segment
from mirada.training.objectives.rewriting import Summarize, Translate
from mirada.training.objectives.text import Denoise, MaskedWords, NextToken

OBJECTIVES: dict[str, type[Objective]] = {
    "lm": NextToken,
    "mlm": MaskedWords,
    "denoise": Denoise,
    "translate": Translate,
    "summarize": Summarize,
    "chat": Chat,
    "classify": Classify,
    "entities": Entities,
    "answer": Answer,
    "segment": Segment,
    "embed": Embed,
}
