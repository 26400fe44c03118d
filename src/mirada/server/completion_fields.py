"""The requests of OpenAI's two routes that write text."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from mirada.server import limits
from mirada.server.fields import Ids, ModelTokenIds, Strict, Width, Writing, some
from mirada.server.refusals import Refusal

USUAL_COMPLETION = 16  # tokens, as OpenAI publishes
OPENAI_MODEL = re.compile(
    r"ft:.*|((chat)?gpt-[3-9].*)|o\d(-.*)?|((text|code)-)?(ada|babbage|curie|cushman|davinci)(-(\d+|codex))?"
)
Count = Annotated[int, Field(ge=0)]
Likeliest = Annotated[int, Field(ge=0, le=limits.LIKELIEST)]


class StreamOptions(Strict):
    ignored = ("include_obfuscation",)
    include_usage: bool = False


class JsonSchema(Strict):
    ignored = ("name", "description", "strict")  # the schema always holds
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Completing(Writing):
    max_tokens: Count | None = None
    n: Width | None = Field(
        None, description="How many texts. More than one turns sampling on, unless there are beams."
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    model_token_ids: ModelTokenIds = False

    def options(self) -> dict[str, Any]:
        asked = super().options()
        if asked.get("logit_bias"):
            self._check_tokenizer("logit_bias")
        _merge(asked, "max_new_tokens", "max_tokens", self.max_tokens)
        _merge(asked, "num_return_sequences", "n", self.n)
        if (form := self.response_format).type == "json_schema" and form.json_schema is None:
            raise Refusal("response_format needs a json_schema", field="response_format")
        if form.type != "text":
            schema = form.json_schema.schema_ if form.json_schema else {"type": "object"}
            _merge(asked, "schema", "response_format", schema)
        return asked

    @property
    def top_logprob_count(self) -> int | None:
        """How many alternatives to list for each token, if log-probabilities are wanted."""
        raise NotImplementedError

    def _check_tokenizer(self, field: str) -> None:
        """Clients of these routes choose their tokenizer by the model's name, so an alias can mislead them."""
        if OPENAI_MODEL.fullmatch(self.model or "") and not self.model_token_ids:
            message = (
                f"{field} holds token ids, but {self.model} is another model here, without OpenAI's tokenizer. "
                'Send only text, or use this model\'s own tokenizer and add "model_token_ids": true'
            )
            raise Refusal(message, field=field, code="foreign_token_ids")


class CompletionRequest(Completing):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The kettle", "max_tokens": 20}]})
    neutral: ClassVar = Writing.neutral | {"suffix": ("",)}
    prompt: str | some(str) | Ids | some(Ids) = Field("", description="Texts or token ids.")  # type: ignore[valid-type]
    echo: bool = False
    logprobs: Likeliest | None = None
    best_of: Width | None = Field(None, description="Only 1, or the same as n.")

    def options(self) -> dict[str, Any]:
        asked = super().options()
        if self.best_of not in (None, 1, asked.get("num_return_sequences")):
            raise Refusal("This server doesn't support best_of; use num_beams", 400, "best_of", "unsupported_parameter")
        return asked if "max_length" in asked else {"max_new_tokens": USUAL_COMPLETION} | asked

    @property
    def top_logprob_count(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[Any]:
        one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        prompts = [self.prompt] if one else list(self.prompt)
        if not isinstance(prompts[0], str):
            self._check_tokenizer("prompt")
        return prompts


class TextPart(Strict):
    model_config = ConfigDict(extra="ignore")
    type: Literal["text"]
    text: str


class Message(Strict):
    """Front ends send earlier messages back with notes of their own, which are no part of the prompt."""

    model_config = ConfigDict(extra="ignore")
    neutral: ClassVar = {"tool_calls": ([],), "function_call": (), "audio": (), "images": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | some(TextPart, least=0) = ""  # type: ignore[valid-type]
    name: str | None = None

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        named = {} if self.name is None else {"name": self.name}
        return {"role": "system" if self.role == "developer" else self.role, "content": text, **named}


class ChatRequest(Completing):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 30}]}
    )
    neutral: ClassVar = Writing.neutral | {
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("audio", "reasoning_effort", "web_search_options", "moderation"), ()),
        "modalities": ([], ["text"]),
        "verbosity": ("medium",),
    }
    messages: some(Message, limits.MESSAGES)  # type: ignore[valid-type]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")

    def options(self) -> dict[str, Any]:
        newer = self.max_completion_tokens
        return super().options() | ({} if newer is None else {"max_new_tokens": newer})

    @property
    def top_logprob_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs: true", field="top_logprobs")
        return self.top_logprobs if self.logprobs else None


def _merge(asked: dict[str, Any], option: str, field: str, value: Any) -> None:
    if value is not None and asked.setdefault(option, value) != value:
        raise Refusal(f"{field} and {option} are the same setting, and they differ", field=field)
