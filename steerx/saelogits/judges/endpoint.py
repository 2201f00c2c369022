"""A model behind an OpenAI-compatible endpoint as the judge."""

from __future__ import annotations

import ipaddress
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any
from urllib.parse import urlsplit

from steerx._support.arguments import check_count, checked_number
from steerx.saelogits.candidates import Candidate
from steerx.saelogits.judges.prompting import consult
from steerx.saelogits.judging import JudgeError, Verdict

_USUAL_KEY = "OPENAI_API_KEY"
_USUAL_HOST = "api.openai.com"
_AUTO = "auto"
_TRANSIENT = (408, 429, 500, 502, 503, 504, 529)
_BACKOFF = 0.5  # the retries wait 0, 1, 2, 4, ... seconds
_LONGEST_WAIT = 60  # seconds, whatever a Retry-After header asks
_SHORTEST_SECRET = 8  # a shorter key is a local server's placeholder, and could match a latent's id


@dataclass(frozen=True)
class EndpointJudge:
    """Sends the concept, the topics and the candidates' tokens to ``base_url``/chat/completions.

    It never sends your examples. `sae_logits` first sends one short request, so that a wrong address, model
    or key fails before the texts are read. A key is never stored or shown. It goes over plain http only to
    this machine, and redirects are not followed.

    Time-outs, lost connections, 408, 429, 500, 502 to 504 and 529 are retried with growing waits, or as
    Retry-After says, up to a minute. What still fails raises OSError.

    Args:
        base_url: Such as "http://localhost:8000/v1".
        model: The server's name for the model.
        key_variable: The environment variable that holds the key, read for each request. With None, no key
            is sent. "auto" sends OPENAI_API_KEY to api.openai.com, and no key to any other server.
        timeout: Seconds to wait for the connection, and for each part of the reply.
        retries: How often to repeat a request after a time-out, a lost connection, a 429 or a server error.
        options: More fields of the request. By default the temperature is 0, unless the model refuses that.
    """

    base_url: str
    model: str
    _: KW_ONLY
    key_variable: str | None = _AUTO
    timeout: float = 60.0
    retries: int = 3
    options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        kinds: dict[str, Any] = {
            "base_url": str,
            "model": str,
            "key_variable": str | None,
            "options": Mapping | None,
        }
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must not be a {type(getattr(self, name)).__name__}")
        # These messages quote nothing, since a key may have been put in the wrong place.
        url = urlsplit(self.base_url)
        if url.scheme not in ("http", "https") or not url.hostname or set("@?#\\") & set(self.base_url):
            raise ValueError("base_url must be an http or https address without credentials or a query")
        if self.key_variable not in (None, _AUTO, _USUAL_KEY) and self.key_variable not in os.environ:
            raise ValueError("key_variable must be the name of an environment variable that is set")
        check_count("retries", self.retries, 0)
        if checked_number("timeout", self.timeout) <= 0:
            raise ValueError(f"timeout must be above 0, got {self.timeout}")
        self._key()

    def __call__(self, concept: str, candidates: Sequence[Candidate], exclude: Sequence[str] = ()) -> Verdict:
        return consult(self.ask, concept, candidates, exclude)

    @property
    def _variable(self) -> str | None:
        if self.key_variable != _AUTO:
            return self.key_variable
        return _USUAL_KEY if urlsplit(self.base_url).hostname == _USUAL_HOST else None

    def _key(self) -> str:
        key = os.environ.get(self._variable, "").strip() if self._variable else ""
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"the key in {self._variable} has characters that a header cannot hold")
        if key and urlsplit(self.base_url).scheme == "http" and not _is_loopback(self.base_url):
            raise ValueError(
                f"the key in {self._variable} would travel unencrypted; use https, or key_variable=None"
            )
        return key

    def check(self) -> None:
        """Raise OSError for a wrong address, model or key. It sends one short request of its own."""
        if '"choices"' not in (body := self._reply("Reply with the word OK.")):
            raise OSError(f"the judge at {self.base_url} gave no chat completion: {body[:300]!r}")

    def ask(self, prompt: str) -> str:
        """The reply to one user message."""
        return _without(self._key(), _content(self._reply(prompt)))

    def _reply(self, prompt: str) -> str:
        key = self._key()
        request = {
            **(self.options or {}),
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
        }
        preferred = {"temperature": 0} if self.options is None else {}
        try:
            status, body = self._post(request | preferred, key)
            if preferred and status in (400, 422) and "temperature" in body:  # as reasoning models answer
                status, body = self._post(request, key)
        except OSError as error:  # the original holds the request, and so the key
            status, body = 0, str(error)
        body = _without(key, body)
        if status != 200:
            raise OSError(f"the judge at {self.base_url} {_failure(status, body, self._variable)}")
        return body

    def _post(self, request: Mapping[str, Any], key: str) -> tuple[int, str]:
        import requests  # only this judge needs it
        from urllib3.util import Retry

        def authorize(prepared: Any) -> Any:  # as auth=, it also keeps ~/.netrc from being sent instead
            prepared.headers.update({"Authorization": f"Bearer {key}"} if key else {})
            return prepared

        retry = Retry(
            self.retries,
            allowed_methods=["POST"],
            status_forcelist=_TRANSIENT,
            backoff_factor=_BACKOFF,
            raise_on_status=False,
            retry_after_max=_LONGEST_WAIT,
        )
        url = f"{self.base_url.rstrip('/')}/chat/completions"
        with requests.Session() as session:
            session.trust_env = not _is_loopback(url)  # a proxy would see a plain request's key
            session.mount(f"{urlsplit(url).scheme}://", requests.adapters.HTTPAdapter(max_retries=retry))
            reply = session.post(
                url, json=request, auth=authorize, timeout=self.timeout, allow_redirects=False
            )
            return reply.status_code, reply.content.decode(errors="replace")


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _without(key: str, text: str) -> str:
    if len(key) < _SHORTEST_SECRET:
        return text
    return text.replace(key, "[key]").replace(key.replace("/", "\\/"), "[key]")  # JSON may escape a slash


def _failure(status: int, body: str, key_variable: str | None) -> str:
    if not status:
        return f"did not answer: {body}"
    if 300 <= status < 400:
        return f"answered with a redirect ({status}), which is never followed; give the final address"
    if status in (401, 403):  # such a reply often quotes a part of the key
        advice = (
            f"check the key in {key_variable}" if key_variable else "no key was sent, so name a key_variable"
        )
        return f"refused the request ({status}); {advice}"
    return f"answered {status}: {body[:300]!r}"


def _content(body: str) -> str:
    try:
        choice = json.loads(body)["choices"][0]
        message, cut = choice["message"], choice.get("finish_reason") == "length"
        content, refusal = message.get("content"), message.get("refusal")
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type", "text") == "text")
        if content is None:  # a server that finds no end of the reasoning gives the whole reply as reasoning
            content = message.get("reasoning_content") or message.get("reasoning") or ""
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        content, cut, refusal = None, False, None
    if cut:
        raise JudgeError("the judge's reply was cut short; allow it more tokens in options")
    if refusal:
        raise JudgeError(f"the judge refused to answer: {str(refusal)[:300]!r}")
    if not isinstance(content, str):
        raise JudgeError(f"the judge's reply is not a chat completion with text: {body[:300]!r}")
    return content
