"""Servers on 127.0.0.1 that a benchmark starts, calls and ends."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

PATIENCE = 300  # seconds, for a start or a request


def steerx_serve(*arguments):
    return [sys.executable, "-m", "steerx", "serve", *map(str, arguments)]


def transformers_serve(*arguments):
    return [sys.executable, "-m", "transformers.cli.transformers", "serve", *map(str, arguments)]


@contextmanager
def started(command):
    """The server's process and address, at once. `wait_for` tells when it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=subprocess.DEVNULL
    )
    try:
        yield process, f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()


def wait_for(process, url):
    deadline = time.monotonic() + PATIENCE
    with httpx.Client(trust_env=False, timeout=PATIENCE) as http:
        while process.poll() is None and time.monotonic() < deadline:
            try:
                return http.get(f"{url}/health").raise_for_status()
            except httpx.ConnectError:
                time.sleep(0.2)
    raise RuntimeError(f"this server did not start: {process.args}")


def client(url):
    return httpx.AsyncClient(base_url=url, trust_env=False, timeout=PATIENCE)


async def streamed(http, request, leave_after=None):
    """A chat's text, its number of tokens, and the seconds until its first piece."""
    request = {**request, "stream": True, "stream_options": {"include_usage": True}}
    pieces, tokens, start, first = [], None, time.perf_counter(), None
    async with http.stream("POST", "/v1/chat/completions", json=request) as reply:
        reply.raise_for_status()
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                pieces += filter(None, (choice["delta"].get("content") for choice in chunk["choices"]))
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                first = first or (time.perf_counter() - start if pieces else None)
            if leave_after is not None and len(pieces) >= leave_after:
                break
    return "".join(pieces), tokens, first
