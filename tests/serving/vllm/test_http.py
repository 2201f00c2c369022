"""The server, through the openai client."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import openai
import pytest
import requests

from steerx.serving.vllm.launch import MIDDLEWARE
from tests.serving.vllm.helpers import ENGINE, MIXED, needs_vllm, prompt

needs_vllm()

KEY = "a-key"
START_SECONDS = 900  # after which it has hung, even on a crowded machine
OPTIONS = [
    part
    for name, value in ENGINE.items()
    for part in (f"--{name.replace('_', '-')}", value if isinstance(value, str) else json.dumps(value))
    if part != "true"
]


@contextmanager
def starting(command, log, **variables):
    """Gives a function that waits until the server is up, and returns its process and address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
    command = [*command, *OPTIONS, "--host", "127.0.0.1", "--port", str(port)]
    variables["TORCHDYNAMO_DISABLE"] = "1"  # even an eager vLLM compiles a few helpers, which is slow
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, env={**os.environ, **variables})

    def started():
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
            with suppress(requests.RequestException):
                if requests.get(f"{url}/health", timeout=5).ok:
                    return server, url
            time.sleep(1)

    try:
        yield started
    finally:
        server.terminate()
        server.wait(START_SECONDS)


def client_of(url, key=KEY):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def complete(url, name, ids, tokens=4, **options):
    extra = {"ignore_eos": True, "return_token_ids": True, **options.pop("extra_body", {})}
    options = {"max_tokens": tokens, "temperature": 0, "extra_body": extra, **options}
    return client_of(url).completions.create(model=name, prompt=ids, **options)


@pytest.fixture(scope="module")
def shelf(shelves, quick_start):
    from vllm import EngineArgs

    EngineArgs(**shelves("llama").options()).create_model_config()  # which caches the inspection
    return shelves("llama")


@pytest.fixture(scope="module")
def servers(shelf, tmp_path_factory):
    """Both commands, which start side by side."""
    logs = tmp_path_factory.mktemp("logs")
    ours = [sys.executable, "-m", "steerx", "serve", "--engine", "vllm", "--model", str(shelf.folder)]
    ours += [part for name, path in shelf.paths.items() for part in ("--control", f"{name}={path}")]
    ours += ["--max-body-bytes", "20000", "--", "--enable-prompt-tokens-details"]
    theirs = ["vllm", "serve", str(shelf.folder), "--middleware", MIDDLEWARE, "--pipeline-parallel-size", "2"]
    theirs += ["--additional-config", json.dumps({"steerx": {"controls": shelf.paths}})]
    with (
        starting(ours, logs / "steerx", STEERX_API_KEY=KEY) as first,
        starting(theirs, logs / "vllm") as second,
    ):
        yield first, second


class TestSteerxServe:
    @pytest.fixture(scope="class")
    def served(self, servers):
        return servers[0]()

    @pytest.fixture
    def url(self, served):
        return served[1]

    def test_the_models_are_the_base_and_the_controls(self, shelf, url):
        models = client_of(url).models
        assert [model.id for model in models.list()] == ["plain", *shelf.paths]
        assert models.retrieve("add:2").id == "add:2"
        assert str(shelf.folder) not in models.list().model_dump_json()

    def test_concurrent_requests_each_get_their_own_steering(self, shelf, url):
        with ThreadPoolExecutor(len(MIXED)) as pool:
            replies = list(pool.map(lambda name: complete(url, name, prompt(40)), MIXED))
        for name, reply in zip(MIXED, replies, strict=True):
            assert (reply.model, reply.choices[0].token_ids) == (name, shelf.expected(name, prompt(40), 4)[0])

    def test_a_chat_whole_and_streamed(self, shelf, url):
        name, chat = "response+head:2", client_of(url).chat.completions
        request = {"model": name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
        request |= {"temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
        whole, chunks = chat.create(**request), list(chat.create(**request, stream=True))
        expected = shelf.expected(name, whole.prompt_token_ids, 4)[0]
        assert whole.choices[0].token_ids == expected
        assert [
            id for chunk in chunks for id in getattr(chunk.choices[0], "token_ids", None) or ()
        ] == expected
        assert {reply.model for reply in (whole, *chunks)} == {name}

    def test_every_sampled_choice_is_steered(self, shelf, url):
        reply = complete(url, "add+head", prompt(5), 2, n=2, temperature=1, extra_body={"top_k": 1})
        assert [choice.token_ids for choice in reply.choices] == [
            shelf.expected("add+head", prompt(5), 2)[0]
        ] * 2

    def test_only_equal_steering_shares_the_cache(self, shelf, url):
        ids, hits = prompt(40, 7), []
        for name in "add", "plain", "cap", "add":
            reply = complete(url, name, ids, 2)
            assert reply.choices[0].token_ids == shelf.expected(name, ids, 2)[0]
            hits.append(getattr(reply.usage.prompt_tokens_details, "cached_tokens", 0))
        assert hits == [0, 0, 0, 32]

    @pytest.mark.parametrize(
        ("status", "fields"),
        [
            (404, {"model": "none"}),
            (400, {"model": "add:much"}),
            (400, {"model": "add:5"}),
            (400, {"model": "cap:2"}),
            (400, {"model": "add+cap+out+last+head"}),
            (400, {"model": 3}),
            (400, {"use_beam_search": True}),
            (400, {"vllm_xargs": {"steerx": "cap"}}),
            (400, {"vllm_xargs": [1]}),
            (400, {"max_tokens": "many"}),
            (413, {"prompt": "a" * 20_000}),
        ],
    )
    def test_a_bad_request_gets_a_4xx(self, url, status, fields):
        body = {"model": "add", "prompt": "a", "max_tokens": 1, **fields}
        reply = requests.post(f"{url}/v1/completions", json=body, headers={"Authorization": f"Bearer {KEY}"})
        assert reply.status_code == status and reply.json()["error"]["message"]

    def test_another_route_refuses_what_it_cannot_steer(self, url):
        with pytest.raises(openai.NotFoundError):
            client_of(url).responses.create(model="add", input="a", max_output_tokens=1)
        with pytest.raises(openai.BadRequestError):
            bad = {"vllm_xargs": {"steerx": 3}}
            client_of(url).responses.create(model="plain", input="a", max_output_tokens=1, extra_body=bad)

    def test_every_route_but_health_needs_the_key(self, url):
        with pytest.raises(openai.AuthenticationError):
            client_of(url, "wrong").completions.create(model="none", prompt="a")
        assert requests.post(f"{url}/tokenize", json={"prompt": "a"}).status_code == 401
        assert requests.get(f"{url}/health").ok

    def test_it_finishes_its_requests_on_sigterm(self, shelf, served):
        server, url = served
        chunks = complete(url, "add", prompt(5), 16, stream=True)
        ids = list(next(chunks).choices[0].token_ids)
        server.send_signal(signal.SIGTERM)
        ids += [id for chunk in chunks for id in chunk.choices[0].token_ids]
        assert ids == shelf.expected("add", prompt(5), 16)[0]
        assert server.wait(START_SECONDS) == 0


def test_vllms_own_command_on_a_pipeline_of_two(shelf, servers):
    _, url = servers[1]()
    for name in MIXED:
        reply = complete(url, str(shelf.folder) if name == "plain" else name, prompt(40), 3)
        assert reply.choices[0].token_ids == shelf.expected(name, prompt(40), 3)[0]
