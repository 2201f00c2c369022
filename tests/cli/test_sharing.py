"""``steerx export`` and ``steerx push``, and hub ids in the place of controls."""

import io
import shutil
from pathlib import Path

from transformers import AutoTokenizer

from tests.cli.helpers import PROMPTS

GREEDY = "--temperature 0 --tokens 6 --json Hi"


def test_an_export_writes_what_the_control_does(cli):
    result = cli("export vector --model base --strength 30 --out steered --json")
    assert result["format"] == "checkpoint" and result["error"] < 1e-4
    expected = cli(f"generate --model base --control vector --strength 30 {GREEDY}")
    assert cli(f"generate --model steered {GREEDY}") == expected != cli(f"generate --model base {GREEDY}")
    tokenizer = AutoTokenizer.from_pretrained("steered")
    assert tokenizer.padding_side == "right" and tokenizer.pad_token is None
    assert "--force" in cli("export vector --model base --out steered", fails=True)
    assert "adapter" in cli("export vector --model base --strength 30 --out steered --format adapter --force")
    assert cli(f"generate --model steered {GREEDY}") == expected


def test_what_export_refuses(cli):
    assert "only vectors" in cli("export sasa --model base --out new", fails=True)
    assert "holds no control" in cli("export classifier --model base --out new", fails=True)
    assert "own folder" in cli("export vector --model base --out base --force", fails=True)
    assert "ends in .gguf" in cli("export vector --model base --out new --format gguf", fails=True)
    assert not Path("new").exists()


def test_every_command_takes_a_hub_id(cli, hub, monkeypatch):
    for name in "vector", "sasa":
        assert cli(f"push {name} ann/{name} --public --json") == {"url": f"{hub.url}/ann/{name}"}
    expected = cli(f"generate --model base --control vector {GREEDY}")
    shutil.rmtree("sasa")
    Path("vector").unlink()
    assert cli(f"generate --model base --control ann/vector {GREEDY}") == expected
    assert cli("inspect ann/vector --json")["strength"] == 9
    cli("export ann/vector --model base --out steered")
    cli("gate ann/vector --model base --data data.csv --positive yes --out gated")
    cli("distill ann/sasa --model base --prompts prompts.txt --states 200 --tokens 8 --rank 2 --out head")
    cli("sweep --model base --control ann/vector --prompts prompts.txt --tokens 2 --strengths 1 --out r.html")
    assert "ann/vector on base" in Path("r.html").read_text(encoding="utf-8")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/steer vector\n{PROMPTS[0]}\n"))
    assert cli("chat --model base --control ann/vector --tokens 2")


def test_a_repository_is_a_control_a_classifier_or_absent(cli, hub):
    for name in "classifier", "base":
        hub.repos[f"bob/{name}"] = {file.name: file.read_bytes() for file in Path(name).iterdir()}
    expected = cli(f"generate --model base --control classifier --label 1 {GREEDY}")
    assert cli(f"generate --model base --control bob/classifier --label 1 {GREEDY}") == expected
    cli("push vector ann/vector --base-model bob/base")
    expected = cli(f"generate --model base --control vector {GREEDY}")
    assert cli(f"generate --control ann/vector {GREEDY}") == expected
    assert "hub has no control" in cli("generate --control ann/vectr Hi", fails=True)
    hub.asked.clear()
    assert "no such folder" in cli("generate --model base --control sasa/x Hi", fails=True)
    assert "no such folder" in cli("inspect vectr", fails=True)
    assert not hub.asked
