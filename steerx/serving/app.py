"""The routes of the OpenAI-compatible server."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from steerx.serving.access import check_caller
from steerx.serving.admission import encode, jobs_for
from steerx.serving.catalogue import Catalogue
from steerx.serving.engine import Engine
from steerx.serving.errors import RequestError
from steerx.serving.jobs import Update
from steerx.serving.protocol import Body, ChatBody, CompletionBody
from steerx.serving.replies import Reply

T = TypeVar("T")

BODY_SECONDS = 30  # a client that stops halfway must not hold up a shutdown for ever

_log = logging.getLogger("steerx")


def create_app(engine: Engine, catalogue: Catalogue, api_key: str | None = None) -> FastAPI:
    """The ASGI application. ``engine`` must be running while it serves."""

    async def guard(request: Request) -> None:
        check_caller(request.headers, api_key)

    app = FastAPI(openapi_url=None)
    v1, started = APIRouter(prefix="/v1", dependencies=[Depends(guard)]), int(time.time())

    def entry(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "steerx"}

    @app.get("/health")
    async def health() -> Response:
        if not engine.is_alive:
            raise RequestError("the engine has stopped", status=503)
        return JSONResponse({"status": "ok", **engine.load()})

    @v1.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [*map(entry, catalogue.names)]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        catalogue.choices(name)
        return JSONResponse(entry(name))

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _answer(engine, catalogue, request, ChatBody)

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await _answer(engine, catalogue, request, CompletionBody)

    app.include_router(v1)
    for kind in RequestError, HTTPException, ClientDisconnect, Exception:
        app.add_exception_handler(kind, _refusal)
    return app


async def _answer(engine: Engine, catalogue: Catalogue, request: Request, kind: type[Body]) -> Response:
    body = kind.read(await _content(request, engine.limits.body_bytes))
    controls = catalogue.resolve(body.model)
    engine.check_room(1)  # before the prompt costs anything
    prompts = await run_in_threadpool(encode, engine, body)
    inbox = _Inbox()
    jobs = jobs_for(engine, body, prompts, controls, inbox.sender)
    engine.submit(jobs)
    inbox.watch(request, partial(engine.cancel, jobs))
    reply = Reply(body.model, kind is ChatBody, sum(map(len, prompts)))
    if not body.stream:
        return JSONResponse(await reply.whole(inbox.updates(len(jobs))))
    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for proxies
    events = reply.events(await _begun(inbox.updates(len(jobs))), with_usage)
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


async def _begun(items: AsyncIterator[T]) -> AsyncIterator[T]:
    """``items``, once the first has come. Until then a failure can still set the response's status."""
    first = await anext(items)

    async def whole() -> AsyncIterator[T]:
        yield first
        async for item in items:
            yield item

    return whole()


async def _content(request: Request, limit: int) -> bytes:
    # Any web page can post a form to 127.0.0.1, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError("send JSON, with the header Content-Type: application/json", status=415)
    too_large = partial(RequestError, f"the body must be at most {limit:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large()

    async def read() -> bytes:
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > limit:
                raise too_large()
        return bytes(content)

    try:
        return await asyncio.wait_for(read(), BODY_SECONDS)
    except asyncio.TimeoutError:
        raise RequestError(f"the body did not arrive within {BODY_SECONDS} seconds", status=408) from None


class _Inbox:
    """Carries a request's updates from the engine's thread to the event loop."""

    _watchers: ClassVar[set[asyncio.Task[None]]] = set()  # the loop holds tasks only weakly

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Update] | None] = asyncio.Queue()

    def sender(self, index: int) -> Callable[[Update], None]:
        def send(update: Update) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._queue.put_nowait, (index, update))

        return send

    def watch(self, request: Request, then: Callable[[], None]) -> None:
        """Call ``then`` once the client has left or the response is over. ASGI tells of both alike."""

        async def wait() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            then()
            self._queue.put_nowait(None)

        task = asyncio.create_task(wait())
        self._watchers.add(task)
        task.add_done_callback(self._watchers.discard)

    async def updates(self, jobs: int) -> AsyncIterator[tuple[int, Update]]:
        while jobs:
            item = await self._queue.get()
            if item is None:
                raise _left()
            if isinstance(error := item[1].error, RequestError):
                raise error
            if error is not None:
                _log.error("a request failed", exc_info=error)
                raise _failed()
            jobs -= item[1].is_last
            yield item


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # no such route, or no such method
        error = RequestError(error.detail, status=error.status_code)
    elif not isinstance(error, RequestError):
        error = _left() if isinstance(error, ClientDisconnect) else _failed()
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body(), error.status, headers)


def _left() -> RequestError:
    return RequestError("the client has left", status=499)


def _failed() -> RequestError:
    """The cause may name the server's files, so only its log has it."""
    return RequestError("the server failed to write this text; its log says why", status=500)
