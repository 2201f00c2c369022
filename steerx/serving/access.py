"""Who may call a server."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Mapping

from steerx.serving.errors import RequestError

KEY_VARIABLE = "STEERX_API_KEY"


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach ``host``. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_address(host: str, api_key: str | None) -> None:
    """Raise before anything listens where others could call it without a key."""
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise ValueError("the API key must be printable ASCII without spaces, and not empty")
    if api_key is None and not is_loopback(host):
        raise ValueError(f"other machines can reach {host}, so it needs an API key: set {KEY_VARIABLE}")


def check_caller(headers: Mapping[str, str], api_key: str | None) -> None:
    """Raise unless a request with these headers, whose names are in lower case, may be answered."""
    if api_key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), api_key.encode()):
            raise RequestError("the API key is missing or wrong", status=401, code="invalid_api_key")
    # A web page can point a name of its own at 127.0.0.1, and a proxy can make the port public.
    elif not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
        message = f"without an API key, only requests to localhost are answered: set {KEY_VARIABLE}"
        raise RequestError(message, status=403)
