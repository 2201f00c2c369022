"""From a request's body to jobs. Whatever could fail on the request's account fails here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product

from steerx.controls import Control
from steerx.serving.engine import Engine
from steerx.serving.errors import RequestError
from steerx.serving.jobs import Job, Update
from steerx.serving.protocol import Body, ChatBody, CompletionBody
from steerx.text.chat import Chat

_MOST_SYSTEM_MESSAGES = 64  # the encoder renders the conversation once more for each


def encode(engine: Engine, body: Body) -> list[list[int]]:
    """The token ids of each of the request's prompts."""
    texts = (body.n or 1) * (len(body.prompt) if isinstance(body, CompletionBody) else 1)
    if texts > engine.limits.batch:
        raise RequestError(f"a request can ask for at most {engine.limits.batch} texts, got {texts}", "n")
    if isinstance(body, ChatBody):
        return [_checked(engine, _conversation(engine, body), "messages")]
    assert isinstance(body, CompletionBody)
    prompts = (engine.tokens.encode_raw([each])[0] if isinstance(each, str) else each for each in body.prompt)
    return [_checked(engine, ids, "prompt") for ids in prompts]


def jobs_for(
    engine: Engine,
    body: Body,
    prompts: Sequence[Sequence[int]],
    controls: Sequence[Control],
    sender: Callable[[int], Callable[[Update], None]],
) -> list[Job]:
    """One job for each of the reply's choices. ``sender(index)`` takes that choice's updates."""
    vocabulary = min(engine.tokens.size, engine.stack.vocabulary)
    if max(body.logit_bias or [0]) >= vocabulary:
        raise RequestError(f"logit_bias must have token ids below {vocabulary}", "logit_bias")
    chat, stop = isinstance(body, ChatBody), body.stop or ()
    return [
        Job(
            prompt,
            engine.limits.allowance(len(prompt), body.wanted_tokens, engine.stack.max_positions),
            sender(index),
            controls,
            body.sampling(choice),
            stop,
            chat,
        )
        for index, (prompt, choice) in enumerate(product(prompts, range(body.n or 1)))
    ]


def _conversation(engine: Engine, body: ChatBody) -> list[int]:
    if not engine.tokens.has_template:
        raise RequestError("this model has no chat template; use /v1/completions", "messages")
    messages = body.conversation()
    if sum(message["role"] == "system" for message in messages) > _MOST_SYSTEM_MESSAGES:
        raise RequestError(f"at most {_MOST_SYSTEM_MESSAGES} messages can be the system's", "messages")
    try:
        return Chat(engine.tokens, body.template_options()).encode(messages)
    except ValueError as error:
        raise RequestError(str(error), "messages") from None


def _checked(engine: Engine, ids: list[int], param: str) -> list[int]:
    if not ids:
        raise RequestError("the prompt is empty", param)
    if max(ids) >= engine.stack.vocabulary:
        raise RequestError(f"the model has no token {max(ids)}", param)
    return ids
