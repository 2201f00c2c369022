"""A request that cannot be answered, in the terms of OpenAI's API."""

from __future__ import annotations

from typing import Any


class RequestError(ValueError):
    """Its message is shown to the client, so it names nothing of the server's machine."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def quoted(text: str) -> str:
    """A client's text as a message may repeat it: short, and without control characters."""
    return repr(text if len(text) <= 60 else f"{text[:60]}...")
