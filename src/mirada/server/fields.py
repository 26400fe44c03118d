"""What all requests have in common: the model, the decoding options, and the fields that change nothing."""

import hashlib
import json
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from mirada.decoding.options import FIELDS, UNIMPLEMENTED, Options
from mirada.server import limits
from mirada.server.refusals import Refusal


class Unsupported(Refusal, ValueError):
    """Pydantic passes on only a ValueError."""


class Strict(BaseModel):
    """A null is a field left out. An unknown field is refused, since it may be meant to change the result."""

    model_config = ConfigDict(strict=True, extra="forbid")
    ignored: ClassVar[tuple[str, ...]] = ()  # whatever their value
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # unsupported, except at the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _without_harmless(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name in given.keys() & cls.neutral.keys():
            if given[name] is not None and given[name] not in cls.neutral[name]:
                raise Unsupported(f"This server doesn't support {name}", field=name, code="unsupported_parameter")
        dropped = {*cls.ignored, *cls.neutral}
        return {name: value for name, value in given.items() if value is not None and name not in dropped}


class Asking(Strict):
    ignored: ClassVar[tuple[str, ...]] = (
        *("metadata", "store", "service_tier"),  # for OpenAI's own records
        *("prediction", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "keep_alive"),  # speed
    )
    model: str | None = Field(None, description="One of /v1/models; by default, the first that can do the task.")
    user: str | int | None = Field(None, description="Cached prompts are shared only where this is the same.")
    safety_identifier: str | int | None = Field(None, description="The same as user.")
    prompt_cache_key: str | int | None = Field(None, description="The same as user.")

    @property
    def cache_scope(self) -> bytes:
        """Whose cached prompts the request may reuse. A digest, because it is kept for as long as they are."""
        return hashlib.sha256(json.dumps([self.user, self.safety_identifier, self.prompt_cache_key]).encode()).digest()


def some(kind: Any, most: int = limits.INPUTS, least: int = 1) -> Any:
    """A list that is refused at its first fault, not after a message for each."""
    return Annotated[list[kind], Field(min_length=least, max_length=most, fail_fast=True)]


Width = Annotated[int, Field(ge=1, le=limits.WIDTH)]
Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
Ids: Any = some(int, limits.VALUES)
ModelTokenIds = Annotated[bool, Field(description="Says that the token ids come from this model's own tokenizer.")]
Banned: Any = some(int, limits.BANNED, least=0)
# Options checks the ranges. These are the forms in JSON, and the limits that are lower for a shared model.
FORMS: dict[Any, Any] = {
    tuple[int, ...]: int | Banned,
    "bad_words_ids": some(Banned, limits.BANNED, least=0),
    "stop": Stop | some(Stop, limits.STOPS, least=0),
    "num_beams": Width,
    "num_return_sequences": Width,
    "logit_bias": dict[str, float],
    "schema": dict[str, Any],
}


def _field(option: Any) -> tuple[Any, Any]:
    form = FORMS.get(option.name) or FORMS.get(option.type, option.type)
    return form | None, Field(None, alias=option.name, description=option.metadata["expected"])


if TYPE_CHECKING:
    WithOptions = Asking
else:  # Pydantic has a use of its own for the name "schema"
    WithOptions = create_model("WithOptions", __base__=Asking, **{f"{f.name}_": _field(f) for f in fields(Options)})


class Writing(WithOptions):
    neutral: ClassVar = {name: (value,) for name, value in UNIMPLEMENTED.items()}

    def options(self) -> dict[str, Any]:
        asked = {name: getattr(self, f"{name}_") for name in FIELDS if f"{name}_" in self.model_fields_set}
        if "stop" in asked:  # front ends send an empty box as it is
            asked["stop"] = list(filter(None, [asked["stop"]] if isinstance(asked["stop"], str) else asked["stop"]))
        if asked.get("top_k") == -1:  # how other servers say "off"
            asked["top_k"] = 0
        return asked


def check_amount(amount: int, most: int, what: str, field: str | None = None) -> None:
    if amount > most:
        raise Refusal(f"A request may have at most {most:,} {what}, not {amount:,}", field=field)
