"""Every request goes to a loopback server that the test starts."""

import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from steerx import SAE, Site, sae_logits
from steerx.saelogits import EndpointJudge, JudgeError, choose
from steerx.saelogits.judges import endpoint
from tests.helpers.models import WIDTH, tiny_tokenizer
from tests.saelogits.planted import CANDIDATES

KEY = "test-key/0123456789"
HANG, DROP = (None, "hang"), (None, "drop")


def completion(content, finish_reason="stop", **more):
    message = {"content": content, **more}
    return 200, json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}]})


GOOD = completion('{"keep": [7]}')


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, body = server.replies[min(len(server.seen), len(server.replies) - 1)]
        server.seen.append((self.path, self.headers["Authorization"], request))
        if status is None:
            server.done.wait(30 if body == "hang" else 0)
            return
        self.send_response(status)
        self.send_header("Location", f"{server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(endpoint, "_BACKOFF", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen, server.done = (
            f"http://127.0.0.1:{server.server_port}/v1",
            [],
            threading.Event(),
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.done.set()
        server.shutdown()


def ask(server, *replies, **options):
    server.replies, options = replies, {"key_variable": "OPENAI_API_KEY", **options}
    kept, _ = choose(EndpointJudge(server.url, "judge", **options), "joy", CANDIDATES, ["food"])
    return [row.latent for row in kept]


def test_the_request(server):
    judge = EndpointJudge(server.url, "judge")
    assert not server.seen and KEY not in repr(vars(judge))
    assert ask(server, GOOD) == [7]
    ((path, authorization, request),) = server.seen
    assert (path, authorization, request["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "judge")
    assert all(word in request["messages"][0]["content"] for word in ['"joy"', '"food"', '" glad"'])


def test_the_key_comes_from_the_named_variable_or_is_not_sent(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "7\n")
    assert ask(server, GOOD, key_variable="JUDGE_KEY") == ask(server, GOOD, key_variable=None) == [7]
    assert [authorization for _, authorization, _ in server.seen] == ["Bearer 7", None]


def test_by_default_only_the_keys_own_host_gets_it(server, monkeypatch):
    server.replies = [(401, "")]
    with pytest.raises(OSError, match="no key was sent"):
        EndpointJudge(server.url, "judge").ask("Hi")
    monkeypatch.setattr(endpoint, "_USUAL_HOST", "127.0.0.1")
    with pytest.raises(OSError, match="check the key in OPENAI_API_KEY"):
        EndpointJudge(server.url, "judge").ask("Hi")
    assert [authorization for _, authorization, _ in server.seen] == [None, f"Bearer {KEY}"]


def test_a_model_that_refuses_the_temperature(server):
    refusal = 400, "Unsupported value: 'temperature' does not support 0 with this model."
    assert ask(server, refusal, GOOD) == [7]
    assert [request.get("temperature") for _, _, request in server.seen] == [0, None]
    with pytest.raises(OSError, match="temperature"):  # the caller's own is not dropped
        ask(server, refusal, options={"temperature": 0.5})


@pytest.mark.parametrize(
    "replies",
    [
        [completion([{"type": "thinking"}, {"type": "text", "text": '{"keep"'}, {"text": ": [7]}"}])],
        [completion(None, reasoning_content='{"keep": [7]}')],
        [completion(None), GOOD],
        [(529, "overloaded"), GOOD],
    ],
)
def test_other_servers_replies(server, replies):
    assert ask(server, *replies) == [7]


@pytest.mark.parametrize("reply", [(401, ""), (404, "no such model"), (200, "<html>")])
def test_a_wrong_address_or_key_fails_before_the_texts_are_read(server, llama, reply):
    server.replies, texts = [reply], iter(["a", "b"])
    sae = SAE(torch.zeros(WIDTH, 4), torch.zeros(4, WIDTH), site=Site("block_output", 0))
    with pytest.raises(OSError, match="the judge at"):
        sae_logits(
            llama, tiny_tokenizer(), sae, texts, ["c", "d"], "joy", judge=EndpointJudge(server.url, "judge")
        )
    assert list(texts) == ["a", "b"] and "joy" not in str(server.seen)


def test_passing_faults_are_retried(server):
    assert ask(server, (429, ""), (503, ""), DROP, completion('{"keep": [8]}'), GOOD) == [7]
    assert len(server.seen) == 5


def test_a_silent_server_times_out(server):
    with pytest.raises(OSError, match="timed out"):
        ask(server, HANG, timeout=0.1, retries=1)


@pytest.mark.parametrize(
    ("reply", "error", "message", "requests"),
    [
        ((500, f"broken by {KEY}"), OSError, "500.*broken", 3),
        ((400, "x" * 290 + KEY), OSError, "400", 1),
        ((401, f"wrong key {KEY[:12]}"), OSError, "OPENAI_API_KEY", 1),
        ((307, ""), OSError, "redirect", 1),
        (DROP, OSError, "did not answer", 3),
        ((200, f"<html>{KEY}"), JudgeError, "not a chat completion", 1),
        ((200, '{"choices": []}'), JudgeError, "not a chat completion", 1),
        (completion(7), JudgeError, "not a chat completion", 1),
        (completion(None), JudgeError, "last reply: ''", 2),
        (completion(None, refusal="No."), JudgeError, "refused to answer: 'No", 1),
        (completion('{"keep": [7]}', "length"), JudgeError, "cut short", 1),
        (completion(json.dumps({"keep": [KEY]})), JudgeError, "not a candidate", 2),
    ],
)
def test_failures_name_the_cause_and_never_the_key(server, reply, error, message, requests):
    with pytest.raises(error, match=message) as caught:
        ask(server, reply, retries=2)
    assert KEY[:8] not in "".join(traceback.format_exception(caught.value))
    assert [path for path, _, _ in server.seen] == ["/v1/chat/completions"] * requests


def test_a_key_that_cannot_be_sent_safely(server, monkeypatch):
    monkeypatch.setattr(endpoint, "_is_loopback", lambda url: False)
    with pytest.raises(ValueError, match="unencrypted"):
        EndpointJudge(server.url, "judge", key_variable="OPENAI_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(ValueError, match="characters") as caught:
        EndpointJudge(server.url, "judge", key_variable="OPENAI_API_KEY")
    assert KEY not in str(caught.value)


def test_bad_settings(server):
    urls = [
        server.url.removeprefix("http://"),
        server.url.replace("//", f"//me:{KEY[:8]}@"),
        f"{server.url}?{KEY}",
    ]
    others = [("key_variable", KEY), ("timeout", 0), ("retries", -1), ("model", None)]
    for name, value in [*(("base_url", url) for url in urls), *others]:
        with pytest.raises((TypeError, ValueError), match=name) as caught:
            EndpointJudge(**{"base_url": server.url, "model": "judge", name: value})
        assert KEY[:8] not in str(caught.value)
