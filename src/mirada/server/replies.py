"""The forms of the answers, for the OpenAPI description. The routes build plain dicts, which is quicker."""

from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

Item = TypeVar("Item")
Reason = Literal["stop", "length"]


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(BaseModel):
    error: Error


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int] = {}


class Indexed(BaseModel):
    index: int


class TextChoice(Indexed):
    text: str
    logprobs: dict[str, list[Any]] | None
    finish_reason: Reason


class ChatChoice(Indexed):
    message: dict[str, str | None]
    logprobs: dict[str, list[Any] | None] | None
    finish_reason: Reason


class Completion(BaseModel, Generic[Item]):
    id: str
    object: str
    created: int
    model: str
    choices: list[Item]
    usage: Usage


class Listing(BaseModel, Generic[Item]):
    object: Literal["list"]
    data: list[Item]


class Results(Listing[Item], Generic[Item]):
    model: str
    usage: Usage


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    tasks: list[str]
    max_model_len: int | None


class Embedding(Indexed):
    object: Literal["embedding"]
    embedding: list[float] | str


class Text(BaseModel):
    text: str
    finish_reason: Reason
    score: float


class Written(Indexed, Text):
    alternatives: list[Text]


class Label(BaseModel):
    label: str
    score: float


class Span(BaseModel):
    text: str
    start: int | None
    end: int | None
    score: float


class Entity(Span, Label):
    pass


class Box(Label):
    box: tuple[float, float, float, float]


class Labels(Indexed):
    labels: list[Label]


class Entities(Indexed):
    entities: list[Entity]


class Answers(Indexed):
    answers: list[Span]


class Masks(Indexed):
    masks: list[list[Label]]


class Boxes(Indexed):
    boxes: list[Box]
