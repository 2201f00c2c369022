"""Listening on a port until a signal says to stop."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn


def bound(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet. Binding first shows a taken port before a model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: Any) -> uvicorn.Server:
    # Longer than clients keep an idle connection, so that none reuses one just as it is closed.
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_keep_alive=75))


def run(app: Any, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the requests that were accepted are answered."""
    server = server_for(app)
    # uvicorn raises the signal again when it is done, which would otherwise kill the process.
    previous = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        listener.listen()
        announce()
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)
