import re

import pytest

from steerx.cli import main


def columns(output):
    """The plain and the steered column of the demo's table, each as one string."""
    rows = [line[1:-1].split(" | ", 1) for line in output.splitlines() if line.startswith("|")]
    return [" ".join(cell.strip() for cell in column) for column in zip(*rows[1:-1], strict=True)]


@pytest.fixture(params=["chat", "base"])
def folder(request, shelf):
    return str(shelf / request.param)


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
    assert re.search(r"[\d.]+ tokens/s +\| [\d.]+ tokens/s +\|\n[-+]+\n$", output)


@pytest.mark.hub
def test_the_default_demo_turns_gloomy(capsys):
    gloom = re.compile(r"gr[ae]y|dark|desert|desol|wilt|wither|bare|barren|storm|cold|damp|rust|abandon")
    assert main(["demo", "--tokens", "16"]) == 0
    plain, steered = (len(gloom.findall(column)) for column in columns(capsys.readouterr().out))
    assert steered >= plain + 3
