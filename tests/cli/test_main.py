import json
import os
import re
import shlex
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import steerx
from steerx.cli import main, parser

ROOT = Path(steerx.__file__).parents[1]
FIT = ["fit", "--model", "m", "--data", "a.csv", "--out", "o"]
GENERATE = ["generate", "--model", "m", "Hi"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "steerx fit --model"),
        (FIT, 1, "a.csv: No such file"),
        ([*GENERATE, "--control", "happy"], 1, "happy: there is no such folder"),
    ],
)
def test_help_and_mistakes_are_answered_without_torch(tmp_path, arguments, status, message):
    command = [sys.executable, "-X", "importtime", "-m", "steerx", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "steerx.cli" in imported
    assert not {"torch", "transformers"} & imported
    assert result.returncode == status and message in result.stdout + result.stderr


@pytest.mark.parametrize("name", ["sasa", "vector"])
def test_inspect_reads_a_header_without_torch(shelf, name):
    command = [sys.executable, "-X", "importtime", "-m", "steerx", "inspect", str(shelf / name), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert "torch" not in {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert steerx.controls.describe(shelf / name).items() <= json.loads(result.stdout).items()


def test_the_examples_in_the_help_and_the_manual_parse():
    manual = (ROOT / "docs/reference/cli.md").read_text(encoding="utf-8").replace("\\\n", "")
    lines = re.findall(r"^steerx (.*)", manual, re.MULTILINE)
    assert len(lines) > 4
    modules = {name: import_module(f"steerx.cli.{name}") for name in parser.COMMANDS}
    lines += [f"{name} {example}" for name, module in modules.items() for example in module.EXAMPLES]
    for line in lines:
        assert parser.parse(shlex.split(line, comments=True)).command == line.split()[0]


def test_info(capsys):
    assert main(["info"]) == 0
    output, info = capsys.readouterr().out, steerx.build_info()
    assert f"{info['in_use']['cpu']} on cpu" in output
    assert ", ".join(info["built"]) in output
    assert torch.__version__.split("+")[0] in output
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["in_use"] == info["in_use"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "command"),
        (["dance"], "dance"),
        (["demo", "--tokens", "0"], "--tokens"),
        (["demo", "--beta", "nan"], "--beta"),
        (["demo", "--beta", "much"], "--beta"),
        (["demo", "--prompt", " "], "--prompt"),
        (["fit", "--model", "m", "--data", "a.csv"], "--out"),
        ([*FIT, "--out", "joy.gguf"], "--out names a folder"),
        ([*FIT, "--kl", "0"], "--kl"),
        ([*FIT, "--encoding", "klingon"], "--encoding"),
        ([*FIT, "--layers", "-1,2"], "--layers needs --method diffmean"),
        ([*FIT, "--sae", "s"], "--concept"),
        (["generate", "--model", "m"], "a prompt or --prompts"),
        ([*GENERATE, "--out", "results/"], "a file, not a folder"),
        ([*GENERATE, "--strength", "2"], "need a --control"),
        ([*GENERATE, "--control", ".", "--label", "joy"], "classifier"),
        ([*GENERATE, "--control", ".", "--strength", "1", "--strength", "-1e3"], "2 times for 1 controls"),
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


@pytest.mark.parametrize(
    "command",
    [
        "generate --model owner/absent Hi",
        "generate --model base --control owner/absent Hi",
        "fit --model base --data data.csv --positive yes --sae owner/absent --concept joy --out new",
    ],
)
def test_an_unreachable_hub_is_one_line_without_a_wait(cli, monkeypatch, command):
    waits = []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", waits.append)
        assert re.search("owner/absent.*(couldn't connect|out of reach)", cli(command, fails=True))
    assert not waits and not constants.HF_HUB_OFFLINE
