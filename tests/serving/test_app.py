"""The server as the real openai client sees it."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from steerx.serving import app
from steerx.serving.access import check_address
from steerx.serving.limits import Limits
from tests.helpers.models import EOS, tiny_model, tiny_tokenizer
from tests.helpers.serving import PATIENCE, Custom, alone, client_of, every_kind, serving, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of the completions route

HELLO = [{"role": "user", "content": "Hello"}]
LIMITS = Limits(body_bytes=20_000, prompt_tokens=300, new_tokens=400, batch=8)
PRINTABLE = {str(token): 50 for token in range(94)}


@pytest.fixture(scope="module")
def parts():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    return model, tokenizer, every_kind(model, tokenizer)


@pytest.fixture(scope="module")
def url(parts):
    def broken(input_ids, scores):
        if input_ids.shape[1] > 8:
            raise OSError("/secret/path")
        return scores

    with serving(*parts[:2], {**parts[2], "broken": Custom(broken)}, LIMITS) as address:
        yield address


@pytest.fixture(scope="module")
def client(url):
    with client_of(url) as opened:
        yield opened


def http(method, url, **options):
    with httpx.Client(trust_env=False, verify=False, timeout=PATIENCE) as opened:
        return opened.request(method, url, **options)


def chat_ids(tokenizer, messages=HELLO):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_models_lists_the_plain_model_and_each_control(client, parts):
    assert [model.id for model in client.models.list()] == ["tiny", *parts[2], "broken"]
    assert client.models.retrieve("a+head:-1").id == "a+head:-1"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("owner/model")


def test_concurrent_requests_get_their_own_steering_and_seed(client, parts):
    model, tokenizer, kinds = parts
    a, head, sasa = kinds["a"], kinds["head"], kinds["sasa"]
    cases = {
        "tiny": [],
        "a:0": [],
        "a": [a],
        "b:0.5": [kinds["b"].with_strength(1.5)],
        "a+head:-1": [a, head.with_strength(-2)],
        "sasa:2+a": [sasa.with_strength(60), a],
        "fudge": [kinds["fudge"]],
        "outsider": [kinds["outsider"]],
    }

    def ask(name):
        reply = client.chat.completions.create(model=name, messages=HELLO, max_tokens=8, seed=len(name))
        assert reply.model == name and reply.usage.prompt_tokens == len(chat_ids(tokenizer))
        return reply.choices[0].message.content, reply.usage.completion_tokens

    with ThreadPoolExecutor(len(cases)) as pool:
        found = list(pool.map(ask, cases))
    ids = chat_ids(tokenizer)
    assert found == [alone(model, tokenizer, ids, each, 8, 1.0, len(name)) for name, each in cases.items()]


def test_a_streamed_chat_adds_up_to_the_whole_one(client):
    request = {"model": "a", "messages": HELLO, "max_completion_tokens": 30, "seed": -3, "n": 2}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert len(chunks) > 10 and len({chunk.id for chunk in chunks}) == 1 and chunks[-1].choices == []
    assert chunks[-1].usage == whole.usage
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    one, other = (
        [(each.index, each.message.role, each.message.content, each.finish_reason) for each in reply.choices]
        for reply in (whole, streamed)
    )
    assert one == other and one[0][2] != one[1][2]
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    openai.types.chat.ChatCompletionChunk.model_validate(chunks[0].to_dict())


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_p": 0.3}, {"top_k": 3}, {"top_k": 0, "min_p": 0.2}, {"repetition_penalty": 3.0}],
    ids=str,
)
def test_sampling_fields_mean_what_they_do_in_generate(client, parts, settings):
    model, tokenizer, _ = parts
    request = {"model": "tiny", "max_tokens": 20, "temperature": 1.3, "seed": 5, "extra_body": settings}
    reply = client.completions.create(prompt="Once", **request)
    expected = alone(model, tokenizer, tokenizer.encode("Once"), [], 20, 1.3, 5, **settings)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == expected
    openai.types.Completion.model_validate(reply.to_dict())


def test_prompts_come_as_texts_or_ids_and_one_or_several(client, parts):
    def texts(prompt):
        reply = client.completions.create(model="a", prompt=prompt, max_tokens=6, temperature=0)
        return [choice.text for choice in reply.choices]

    one, two = parts[1].encode("One"), parts[1].encode("Two")
    assert texts(["One", "Two"]) == texts([one, two]) == texts("One") + texts(two)


def test_without_a_seed_each_text_is_new_and_torchs_generator_is_left_alone(client):
    state = torch.get_rng_state()
    reply = client.completions.create(model="tiny", prompt="A", max_tokens=12, n=4, logit_bias=PRINTABLE)
    assert len({choice.text for choice in reply.choices}) == 4 and torch.get_rng_state().equal(state)


def test_a_text_ends_at_a_stop_string_the_eos_or_its_length(client):
    def ask(**more):
        request = {"model": "tiny", "prompt": "A", "max_tokens": 20, "seed": 0, "logit_bias": PRINTABLE}
        reply = client.completions.create(**{**request, **more})
        chunks = [chunk.choices[0] for chunk in client.completions.create(**{**request, **more}, stream=True)]
        text, finish = reply.choices[0].text, reply.choices[0].finish_reason
        assert "".join(chunk.text for chunk in chunks) == text
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [finish]
        return text, finish, reply.usage.completion_tokens

    text, *rest = ask()
    assert rest == ["length", 20] and len(text) == 20
    assert ask(stop=text[7:10]) == (text[:7], "stop", 10)
    assert ask(stop=["\n", f"{text[-2:]} and more"]) == (text, "length", 20)
    assert ask(logit_bias={str(EOS): 100}) == ("", "stop", 1)
    assert len(set(ask(frequency_penalty=2, presence_penalty=2)[0])) > len(set(text))


def test_a_control_tokens_name_in_a_message_stays_text(client, parts):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "<eos>"}]}, *HELLO]
    reply = client.chat.completions.create(model="tiny", messages=messages, max_tokens=1)
    plain = chat_ids(parts[1], [{"role": "system", "content": "xxxxx"}, *HELLO])
    assert reply.usage.prompt_tokens == len(plain)


def test_reasoning_comes_apart_from_the_answer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "[assistant]", "[assistant]<think>{% if enable_thinking is false %}</think>{% endif %}"
    )
    script = [*tokenizer.encode("Hm.</think>Yes."), EOS]
    opening, closing = tokenizer.encode("<think></think>")

    def dictate(input_ids, scores):
        backwards = input_ids[0].flip(0).tolist()
        at = 4 + backwards.index(closing) if closing in backwards else backwards.index(opening)
        return scores.index_fill(1, torch.tensor([script[at]]), 1e3)

    with serving(tiny_model("llama"), tokenizer, {"x": Custom(dictate)}) as url, client_of(url) as client:
        request = {"model": "x", "messages": HELLO, "stop": "Hm"}
        reply = client.chat.completions.create(**request).choices[0].message
        assert (reply.reasoning_content, reply.content) == ("Hm.", "Yes.")
        options = {"chat_template_kwargs": {"enable_thinking": False}}
        reply = client.chat.completions.create(**request, extra_body=options).choices[0].message
        assert reply.to_dict() == {"role": "assistant", "content": "Yes."}


BAD = [
    ({"model": "../a"}, 404, "model"),
    ({"model": "a:5"}, 400, "model"),
    ({"model": "cap:2"}, 400, "model"),
    ({"model": None}, 400, "model"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    ({"max_tokens": 401}, 400, "max_tokens"),
    ({"max_tokens": 10**30}, 400, "max_tokens"),
    ({"max_tokens": "5"}, 400, "max_tokens"),
    ({"n": 9}, 400, "n"),
    ({"temperature": -1}, 400, "temperature"),
    ({"temperature": float("nan")}, 400, "temperature"),
    ({"top_p": 1.5}, 400, "top_p"),
    ({"top_k": 2**40}, 400, "top_k"),
    ({"repetition_penalty": 0}, 400, "repetition_penalty"),
    ({"seed": 2**64}, 400, "seed"),
    ({"stop": ["x"] * 17}, 400, "stop"),
    ({"stop": "x" * 257}, 400, "stop.0"),
    ({"logit_bias": {"264": 1}}, 400, "logit_bias"),
    ({"logit_bias": {"-1": 1}}, 400, "logit_bias.-1.[key]"),
    ({"logit_bias": {"1": 101}}, 400, "logit_bias.1"),
    ({"logprobs": 0}, 400, "logprobs"),
    ({"tools": [{"type": "function"}]}, 400, "tools"),
    ({"response_format": {"type": "json_object"}}, 400, "response_format"),
    ({"prompt": ""}, 400, "prompt"),
    ({"prompt": []}, 400, "prompt"),
    ({"prompt": [[]]}, 400, "prompt"),
    ({"prompt": [264]}, 400, "prompt"),
    ({"prompt": "x" * 301}, 400, None),
    ({"prompt": "x" * 300, "max_tokens": 213}, 400, "max_tokens"),
    ({"prompt": "\ud800"}, 400, None),
    ({"prompt": "x" * 20_000}, 413, None),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "tool", "content": "x"}]}, 400, "messages.0.role"),
    ({"messages": [{"role": "user"}]}, 400, "messages.0.content"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content.0.type"),
    ({"messages": [{"role": "system", "content": ""}] * 65}, 400, "messages"),
    (
        {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}},
        400,
        "chat_template_kwargs.chat_template",
    ),
]


@pytest.mark.parametrize(("fields", "status", "param"), BAD, ids=lambda value: ascii(value)[:40])
def test_a_bad_request_is_refused_in_openais_shape(url, fields, status, param):
    route = "chat/completions" if "messages" in fields else "completions"
    content = json.dumps({"model": "tiny", "prompt": "A", "stream": True, **fields})
    reply = http("POST", f"{url}/v1/{route}", content=content, headers={"content-type": "application/json"})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert error.keys() == {"message", "type", "param", "code"} and 0 < len(error["message"]) < 300


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e-5, "top_p": 0, "min_p": 1, "top_k": 2**31 - 1, "repetition_penalty": 0.1},
        {"model": "a:4+b:-4+head:4+sasa:-4"},
        {"stop": "", "tools": [], "tool_choice": "auto", "logprobs": None, "user": "x", "unheard_of": [1]},
    ],
    ids=str,
)
def test_extreme_and_idle_fields_are_answered(url, fields):
    request = {"model": "a", "prompt": "A", "max_tokens": 3, **fields}
    assert http("POST", f"{url}/v1/completions", json=request).json()["usage"]["completion_tokens"] > 0


def test_bodies_and_routes_that_are_not_the_apis_are_refused(url, monkeypatch):
    def status(content, kind="application/json", route="/v1/completions", method="POST"):
        reply = http(method, url + route, content=content, headers={"content-type": kind})
        assert reply.json()["error"]["message"]
        return reply.status_code

    assert [status(body) for body in (b"", b"{", b"[]", b"\xff", b"[" * 15_000)] == [400] * 5
    assert status(iter([b" " * 15_000] * 2)) == 413  # chunked, so its size is not announced
    assert status(b'{"model": "a", "prompt": "A"}', "text/plain") == 415
    assert (status(b"", route="/v1/embeddings"), status(b"", method="GET")) == (404, 405)
    monkeypatch.setattr(app, "BODY_SECONDS", 0.05)
    with opened(url, b"{", announced=100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_failing_control_tells_the_log_why_and_the_client_nothing(client, caplog):
    with pytest.raises(openai.InternalServerError, match="log says why") as whole:
        client.completions.create(model="broken", prompt="A", logit_bias=PRINTABLE)
    with pytest.raises(openai.APIError, match="log says why"):
        list(client.completions.create(model="broken", prompt="A", stream=True, logit_bias=PRINTABLE))
    assert "secret" not in whole.value.response.text and "/secret/path" in caplog.text
    assert client.completions.create(model="a", prompt="A", max_tokens=1).choices


def opened(url, content, announced=None):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), PATIENCE)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {announced or len(content)}\r\n\r\n".encode() + content)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_costing_and_frees_its_place(parts, stream):
    go, steps = threading.Event(), []

    def hold(input_ids, scores):
        steps.append(go.wait(PATIENCE))
        return scores

    def load():
        health = http("GET", f"{url}/health").json()
        return health["status"], health["running"], health["waiting"]

    content = json.dumps({"model": "slow", "prompt": "A", "logit_bias": PRINTABLE, "stream": stream}).encode()
    with (
        serving(*parts[:2], {"slow": Custom(hold)}, Limits(batch=1, queue=1)) as url,
        client_of(url) as client,
    ):
        try:
            with opened(url, content), opened(url, content):
                until(lambda: load() == ("ok", 1, 1))
                with pytest.raises(openai.RateLimitError):
                    client.completions.create(model="tiny", prompt="A")
            until(lambda: load() == ("ok", 0, 0))
        finally:
            go.set()
        assert client.completions.create(model="tiny", prompt="A", max_tokens=5).choices
    assert steps == [True]


def test_a_key_is_asked_of_everyone_but_a_health_check(parts):
    with serving(*parts, api_key="right") as url:
        assert http("GET", f"{url}/health").status_code == 200
        assert http("POST", f"{url}/v1/chat/completions").status_code == 401
        assert http("GET", f"{url}/v1/models", headers={"authorization": b"Bearer \xe9"}).status_code == 401
        with client_of(url, "wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        with client_of(url, "right") as client:
            assert client.models.list(extra_headers={"host": "steered.example"}).data


def test_without_a_key_only_requests_to_localhost_are_answered(url):
    hosts = "localhost:80", "[::1]:80", "127.0.0.1", "steered.example", "localhost.example:80"
    statuses = [http("GET", f"{url}/v1/models", headers={"host": host}).status_code for host in hosts]
    assert statuses == [200, 200, 200, 403, 403]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "steered.example", "", "0"])
def test_any_other_address_needs_a_key(host):
    with pytest.raises(ValueError, match="needs an API key"):
        check_address(host, None)
    with pytest.raises(ValueError, match="not empty"):
        check_address(host, "")
    check_address(host, "key")
