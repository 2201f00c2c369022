"""The bodies of OpenAI's two kinds of request.

A field that would change the answer, and that the server cannot honour, is refused. Fields that it has
never heard of are ignored, since chat programs send many of their own.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from steerx.serving.errors import RequestError
from steerx.serving.sampling import Sampling

Self = TypeVar("Self", bound="Body")

TokenId = Annotated[int, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _prompts(prompt: Any) -> Any:
    is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    return [prompt] if is_ids else _listed(prompt)


def _among(value: Any, choices: tuple[Any, ...]) -> bool:
    """Unlike ``in``, it tells ``logprobs: 0``, which asks for something, from false."""
    return any(type(value) is type(choice) and value == choice for choice in choices)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    """The fields that both routes have."""

    # Fields that are not supported, and the values with which they ask for nothing.
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {
        "response_format": ({"type": "text"},),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "modalities": (["text"],),
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "logprobs": (False,),
        "top_logprobs": (0,),
    }
    model_config = ConfigDict(extra="allow")

    model: str
    max_tokens: Count | None = None
    n: Count | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]] | None, Field(max_length=16), BeforeValidator(_listed)
    ] = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None, Field(max_length=1024)
    ] = None

    @classmethod
    def read(cls: type[Self], text: bytes) -> Self:
        try:
            body = cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            place = ".".join(map(str, first["loc"]))[:100]
            raise RequestError(f"{place or 'the body'}: {first['msg']}", place or None) from None
        for name, value in (body.model_extra or {}).items():
            if name in cls.idle and value is not None and not _among(value, cls.idle[name]):
                raise RequestError(f"{name} is not supported", name, code="unsupported_parameter")
        return body

    @property
    def wanted_tokens(self) -> int | None:
        return self.max_tokens

    def sampling(self, choice: int) -> Sampling:
        """The settings of one of a prompt's ``n`` texts. Their seeds count up from the request's."""
        settings = {field.name: getattr(self, field.name) for field in fields(Sampling)}
        return Sampling(**{**settings, "seed": None if self.seed is None else (self.seed + choice) % 2**64})


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], BeforeValidator(_parts)]


class _TemplateOptions(_Strict):
    model_config = ConfigDict(extra="forbid")  # transformers would also take a whole template here

    enable_thinking: bool | None = None


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=1024)]
    max_completion_tokens: Count | None = None
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    chat_template_kwargs: _TemplateOptions | None = None

    @property
    def wanted_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def conversation(self) -> list[dict[str, str]]:
        return [
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": "".join(part.text for part in message.content),
            }
            for message in self.messages
        ]

    def template_options(self) -> dict[str, Any]:
        options = {"reasoning_effort": self.reasoning_effort, **dict(self.chat_template_kwargs or {})}
        return {name: value for name, value in options.items() if value is not None}


class CompletionBody(Body):
    prompt: Annotated[list[str | list[TokenId]], Field(min_length=1), BeforeValidator(_prompts)]
