import re
import shutil

import pytest

from steerx.cli import main
from tests.helpers.models import tiny_model


def tables(output):
    return [columns(part) for part in output.split("\n\n") if "PLAIN" in part]


def columns(table):
    """The plain and the steered column, each as one string."""
    rows = [line[1:-1].split(" | ", 1) for line in table.splitlines() if line.startswith("|")]
    return [" ".join(cell.strip() for cell in column) for column in zip(*rows[1:-1], strict=True)]


@pytest.fixture(params=["chat", "base"])
def folder(request, shelf):
    return str(shelf / request.param)


def test_a_text_longer_than_the_model_allows(folder, tmp_path, capsys):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tiny_model("gpt2").save_pretrained(tmp_path)  # rotary positions have no hard limit
    assert main(["demo", "--model", str(tmp_path), "--tokens", "500"]) == 1
    assert "512 positions" in capsys.readouterr().err


@pytest.mark.parametrize(("beta", "same"), [("0", True), ("30", False)])
def test_the_columns_differ_by_the_steering_alone(folder, capsys, monkeypatch, beta, same):
    monkeypatch.setenv("COLUMNS", "100")
    prompts = ["--prompt", "One", "--prompt", "And another"]
    assert main(["demo", "--model", folder, "--tokens", "6", "--beta", beta, *prompts]) == 0
    output = capsys.readouterr().out
    assert [plain == steered for plain, steered in tables(output)] == [same] * (1 + folder.endswith("chat"))
    assert "And another ..." in output
    assert re.search(r"[\d.]+ tokens/s +\| [\d.]+ tokens/s +\|\n[-+]+\n$", output)


def test_only_a_chat_model_takes_questions(shelf, capsys):
    asking = ["demo", "--tokens", "2", "--question", "Why so?", "--model"]
    assert main([*asking, str(shelf / "chat")]) == 0
    assert all("Why so?" in column for column in tables(capsys.readouterr().out)[1])
    assert main([*asking, str(shelf / "base")]) == 1
    assert "no chat template" in capsys.readouterr().err


@pytest.mark.hub
def test_the_default_demo_turns_gloomy(capsys):
    gloom = re.compile(r"gr[ae]y|dark|desert|desol|wilt|wither|bare|barren|storm|cold|damp|rust|abandon")
    assert main(["demo", "--tokens", "16"]) == 0
    continued, answered = tables(capsys.readouterr().out)
    plain, steered = (len(gloom.findall(column)) for column in continued)
    assert steered >= plain + 3
    assert ["harsh" in column for column in answered] == [False, True]
    assert all(word in answered[1] for word in ("Paris, the", "life on a farm")), "it should still answer"
