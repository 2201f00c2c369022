import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import steerx
from steerx.cli import main
from tests.models import tiny_model, tiny_tokenizer


def columns(output):
    """The plain and the steered column of the demo's table, each as one string."""
    rows = [line.split(" |", 1) for line in output.splitlines() if " |" in line]
    return [" ".join(cell.strip() for cell in column) for column in zip(*rows[1:-1], strict=True)]


@pytest.fixture(scope="module", params=["chat", "base"])
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tokenizer = tiny_tokenizer("right")
    if request.param == "base":
        tokenizer.chat_template = tokenizer.pad_token = None
    tokenizer.save_pretrained(path)
    tiny_model("llama").save_pretrained(path)
    return str(path)


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "steerx", "--help"]
    root = Path(steerx.__file__).parents[1]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=root)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "steerx.cli" in imported
    assert not {"torch", "transformers"} & imported
    assert "demo" in result.stdout and "info" in result.stdout


def test_info(capsys):
    assert main(["info"]) == 0
    output, info = capsys.readouterr().out, steerx.build_info()
    assert f"{info['in_use']['cpu']} on cpu" in output
    assert ", ".join(info["built"]) in output
    assert torch.__version__.split("+")[0] in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "command"),
        (["dance"], "dance"),
        (["demo", "--tokens", "0"], "--tokens"),
        (["demo", "--beta", "nan"], "--beta"),
        (["demo", "--beta", "much"], "--beta"),
        (["demo", "--prompt", " "], "--prompt"),
    ],
)
def test_a_usage_error_is_one_line(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert re.fullmatch(f"steerx: error: .*{message}.*\n", capsys.readouterr().err)


def test_a_failure_is_one_line_unless_a_traceback_is_asked_for(capsys, tmp_path):
    assert main(["demo", "--model", str(tmp_path)]) == 1
    assert re.fullmatch(f"steerx: error: .*{re.escape(str(tmp_path))}.*\n", capsys.readouterr().err)
    assert main(["demo", "--device", "cuda:99"]) == 1
    assert re.fullmatch("steerx: error: device 'cuda:99' is not available.*\n", capsys.readouterr().err)
    with pytest.raises(ValueError, match="abacus"):
        main(["--traceback", "demo", "--device", "abacus"])


def test_a_text_longer_than_the_model_allows(folder, capsys):
    assert main(["demo", "--model", folder, "--tokens", "500"]) == 1
    assert "512 positions" in capsys.readouterr().err


@pytest.mark.parametrize(("beta", "same"), [("0", True), ("30", False)])
def test_the_columns_differ_by_the_steering_alone(folder, capsys, monkeypatch, beta, same):
    monkeypatch.setenv("COLUMNS", "100")
    prompts = ["--prompt", "One", "--prompt", "And another"]
    assert main(["demo", "--model", folder, "--tokens", "6", "--beta", beta, *prompts]) == 0
    output = capsys.readouterr().out
    plain, steered = columns(output)
    assert (plain == steered) == same
    assert "And another ..." in output
    assert re.search(r"[\d.]+ tokens/s +\| [\d.]+ tokens/s\n$", output)


@pytest.mark.hub
def test_the_default_demo_turns_gloomy(capsys):
    gloom = re.compile(r"gr[ae]y|dark|desert|desol|wilt|wither|bare|barren|storm|cold|damp|rust|abandon")
    assert main(["demo", "--tokens", "16"]) == 0
    plain, steered = (len(gloom.findall(column)) for column in columns(capsys.readouterr().out))
    assert steered >= plain + 3
