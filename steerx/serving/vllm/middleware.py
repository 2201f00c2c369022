"""For ``vllm serve --middleware``: the model name chooses the steering, as with the embedded server."""

from __future__ import annotations

import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs

from steerx.serving.access import check_address, check_caller
from steerx.serving.errors import RequestError
from steerx.serving.limits import Limits
from steerx.serving.vllm import KEY
from steerx.serving.vllm.plan import Plan

_STEERED = "/v1/chat/completions", "/v1/completions"  # on other routes, vLLM knows no control's name


class ModelNames:
    """It also guards every route but /health, where vLLM's own API key leaves several open."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self._started = app, int(time.time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["app"].state
        if scope["type"] == "lifespan":
            try:
                self._prepare(state)
            except ValueError as error:
                await receive()
                return await send({"type": "lifespan.startup.failed", "message": f"steerx: {error}"})
            return await self.app(scope, receive, send)
        route, method = scope["path"].removeprefix(scope.get("root_path", "")), scope.get("method")
        try:
            if route != "/health" and method != "OPTIONS":
                self._check_caller(scope)
            if method == "GET" and (route == "/v1/models" or route.startswith("/v1/models/")):
                return await JSONResponse(self._models(route.removeprefix("/v1/models")[1:]))(
                    scope, receive, send
                )
            if method == "POST" and route in _STEERED:
                scope, receive, send = await self._steered(scope, receive, send)
        except RequestError as error:
            return await JSONResponse(error.body(), error.status)(scope, receive, send)
        except ClientDisconnect:
            return None
        await self.app(scope, receive, send)

    def _prepare(self, state: Any) -> None:
        arguments, plan = state.args, Plan.of(state.vllm_config)
        if plan is None:
            raise ValueError("its middleware needs its settings in --additional-config, and its plugin")
        if envs.VLLM_SKIP_MODEL_NAME_VALIDATION:
            raise ValueError(
                "with VLLM_SKIP_MODEL_NAME_VALIDATION, some routes would ignore a control's name"
            )
        self._keys = checked_keys(arguments)
        self._plan, self._most_bytes = plan, Limits(**plan.limits).body_bytes
        self._bases = arguments.served_model_name or [plan.base]
        self._length = state.vllm_config.model_config.max_model_len
        if shared := plan.controls.keys() & self._bases:
            raise ValueError(f"{min(shared)} is one of the model's names, so a control needs another")

    def _check_caller(self, scope: Scope) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        for key in self._keys[:-1]:
            with suppress(RequestError):
                return check_caller(headers, key)
        check_caller(headers, self._keys[-1])

    def _models(self, name: str) -> dict[str, Any]:
        card = {"object": "model", "created": self._started, "owned_by": KEY, "max_model_len": self._length}
        if not name:
            return {
                "object": "list",
                "data": [{"id": each, **card} for each in (*self._bases, *self._plan.controls)],
            }
        if name not in self._bases:
            self._plan.chosen(name)
        return {"id": name, **card}

    async def _steered(self, scope: Scope, receive: Receive, send: Send) -> tuple[Scope, Receive, Send]:
        """The request as one to the base model that has the name in ``vllm_xargs``."""
        content = bytearray()
        async for chunk in Request(scope, receive).stream():
            content += chunk
            if len(content) > self._most_bytes:
                raise RequestError(f"the body must be at most {self._most_bytes:,} bytes", status=413)
        try:
            body = json.loads(content)
        except (ValueError, RecursionError):
            raise RequestError("the body is not valid JSON") from None
        if not isinstance(body, dict):
            raise RequestError("the body must be a JSON object")
        name, extra = body.get("model"), body.get("vllm_xargs") or {}
        if not isinstance(extra, dict) or KEY in extra:
            message = f"vllm_xargs must be an object without {KEY}; the model name chooses the steering"
            raise RequestError(message, "vllm_xargs")
        if isinstance(name, str) and name not in self._bases:
            if self._plan.chosen(name) and body.get("use_beam_search"):
                raise RequestError("vLLM's beam search cannot be steered", "use_beam_search")
            body.update(model=self._plan.base, vllm_xargs={**extra, KEY: name})
            content = bytearray(json.dumps(body), "ascii")
            send = _renaming(send, self._plan.base, name)
        headers = [*_without_length(scope["headers"]), (b"content-length", b"%d" % len(content))]
        return {**scope, "headers": headers}, _replaying(bytes(content), receive), send


def checked_keys(arguments: Any) -> list[str | None]:
    """The API keys among vLLM's ``arguments``, or only None. It raises if the address needs one."""
    keys: list[str | None] = [key for key in arguments.api_key or [envs.VLLM_API_KEY] if key] or [None]
    for key in keys:
        check_address("localhost" if arguments.uds else arguments.host or "0.0.0.0", key)
    return keys


def _replaying(content: bytes, receive: Receive) -> Callable[[], Awaitable[Message]]:
    waiting: list[Message] = [{"type": "http.request", "body": content}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()  # which tells of a client that leaves

    return replay


def _renaming(send: Send, base: str, name: str) -> Send:
    """Puts ``name`` in each reply's model field. A text cannot imitate that field: its quotes are escaped."""
    old, new = (b'"model":' + json.dumps(each, ensure_ascii=False).encode() for each in (base, name))

    async def renamed(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": _without_length(message["headers"])}
        elif "body" in message:
            message = {**message, "body": bytes(message["body"]).replace(old, new)}
        await send(message)

    return renamed


def _without_length(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name not in (b"content-length", b"transfer-encoding")]
