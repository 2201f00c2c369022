import os

import pytest

from steerx.serving.vllm import launch


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "STEERX_API"))}
    monkeypatch.setattr(os, "environ", kept)


@pytest.fixture
def launched(monkeypatch):
    calls = []
    monkeypatch.setattr(launch, "serve", lambda *arguments: calls.append(arguments))
    return calls


def test_it_passes_on_loopback_the_controls_and_vllms_own_options(cli, launched):
    cli("serve --engine vllm --model chat --control v=vector --max-strength 2 -- --max-num-seqs 3")
    ((arguments, settings, key),) = launched
    assert (
        " ".join(arguments) == "chat --served-model-name chat --host 127.0.0.1 --port 8000 --max-num-seqs 3"
    )
    assert (settings["controls"], settings["max_strength"], key) == ({"v": "vector"}, 2, None)


def test_another_address_without_a_key_is_refused(cli, launched):
    assert "needs an API key" in cli("serve --engine vllm --model chat --host 0.0.0.0", fails=True)
    assert not launched


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--engine vllm --batch-size 32", "--max-num-seqs"),
        ("--engine vllm --max-queue 0", "--max-num-queued-reqs"),
        ("--engine vllm --control classifier", "steerx distill"),
        ("-- --max-num-seqs 3", "unrecognized arguments"),
    ],
)
def test_an_option_of_the_other_engine_is_refused(cli, launched, capsys, options, advice):
    with pytest.raises(SystemExit):
        cli(f"serve --model chat {options}")
    assert advice in capsys.readouterr().err and not launched


def test_vllm_sends_no_usage_reports_and_keeps_to_loopback_unless_told_otherwise():
    launch.keep_private("a-key")
    names = "VLLM_NO_USAGE_STATS", "VLLM_HOST_IP", "VLLM_API_KEY"
    assert [os.environ[name] for name in names] == ["1", "127.0.0.1", "a-key"]
    os.environ["VLLM_NO_USAGE_STATS"] = "0"
    launch.keep_private(None)
    assert os.environ["VLLM_NO_USAGE_STATS"] == "0"
