import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoModelForCausalLM

import steerx
from steerx.serving import server
from tests.helpers.models import tiny_tokenizer
from tests.helpers.serving import alone, client_of, until


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("STEERX_API_KEY", raising=False)


def test_another_address_without_a_key_is_refused_before_anything_is_bound(cli, monkeypatch):
    monkeypatch.setattr(server, "bound", lambda *address: pytest.fail("it went on to bind"))
    assert "needs an API key" in cli("serve --model chat --host 0.0.0.0", fails=True)
    monkeypatch.setenv("STEERX_API_KEY", "")
    assert "not empty" in cli("serve --model chat --host 0.0.0.0", fails=True)


def test_a_taken_port_is_refused_before_the_model_is_loaded(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli(f"serve --model ./none --port {taken.getsockname()[1]}", fails=True)


def test_a_control_that_cannot_write_is_refused_at_the_start(cli, monkeypatch):
    monkeypatch.setattr(steerx.SteeringVector, "attach", lambda *arguments: 1 / 0)
    assert "v cannot write" in cli("serve --model chat --control v=vector --port 0", fails=True)


def test_it_serves_on_loopback_and_finishes_its_requests_on_sigterm(shelf):
    command = "-m steerx serve --model chat --control v=vector --control sasa --port 0 --batch-size 1"
    environment = {**os.environ, "STEERX_API_KEY": "secret", "PYTHONPATH": os.pathsep.join(sys.path)}
    options = {"cwd": shelf, "env": environment, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *command.split()], **options) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            url = re.fullmatch(r"Serving chat, v, sasa at (http://127\.0\.0\.1:\d+)/v1\n", line)[1]
            with client_of(url, "secret") as client, ThreadPoolExecutor(1) as pool:
                request = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "stream": True}
                long = {"max_tokens": 400, "logit_bias": {"256": -100}}
                running = client.chat.completions.create(model="chat", **request, **long)
                waiting = pool.submit(client.chat.completions.create, model="v:0.5", **request, max_tokens=9)
                until(lambda: waiting.done() or client.get(f"{url}/health", cast_to=object)["waiting"])
                process.send_signal(signal.SIGTERM)
                assert list(running)[-1].choices[0].finish_reason == "length"
                text = "".join(chunk.choices[0].delta.content for chunk in waiting.result())
            until(lambda: process.poll() is not None)
            assert (process.returncode, process.stderr.read()) == (0, "")
        finally:
            process.kill()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(shelf / "chat"), tiny_tokenizer()
    vector = steerx.load(shelf / "vector", model).with_strength(4.5)
    assert text == alone(model, tokenizer, tokenizer.encode("[user]Hi<eos>[assistant]"), vector, 9)[0]
