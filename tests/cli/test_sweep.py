from pathlib import Path

import pytest

import steerx
from steerx.cli import parser, sweep
from tests.cli.helpers import PROMPTS
from tests.helpers.models import tiny_tokenizer
from tests.helpers.scorers import encoder

SWEEP = "sweep --model chat --prompts prompts.txt --tokens 4"


def test_the_rows_are_the_librarys(cli, llama):
    options = "--control vector --strengths -5,0 8 --scorer classifier --label negative --reference Smile."
    found = cli(f"{SWEEP} {options} --out report.html --json")
    control, settings = steerx.load("vector", llama), {"label": 0, "reference": "Smile.", "max_new_tokens": 4}
    expected = steerx.sweep(llama, tiny_tokenizer(), control, PROMPTS, [-5, 0, 8], encoder(), **settings)
    for row, same in zip([*found["rows"], found["reference"]], [*expected, expected.reference], strict=True):
        assert (row["strength"], row["score"]) == (same.strength, pytest.approx(same.score, abs=1e-4))
    assert "Four, at last" in Path("report.html").read_text(encoding="utf-8")


def test_a_table_around_the_controls_own_strength(cli):
    lines = cli(f"{SWEEP} --control sasa").splitlines()
    assert [line.split()[0] for line in lines] == ["strength", "0", "15", "30", "45", "60"]


def test_mistakes_are_found_before_the_model_is_loaded(cli):
    sweep = f"{SWEEP} --model ./absent --control sasa"
    assert "data.csv exists" in cli(f"{sweep} --out data.csv", fails=True)
    assert "--scorer ./typo" in cli(f"{sweep} --scorer ./typo", fails=True)
    Path("sasa/control.safetensors").write_bytes(b"damaged")
    assert "cannot load a control" in cli(sweep, fails=True)


def test_a_closed_pipe_does_not_lose_the_report(cli, monkeypatch):
    def closed(text):
        raise BrokenPipeError

    monkeypatch.setattr("steerx.cli.console.show", closed)
    with pytest.raises(BrokenPipeError):
        sweep.run(parser.parse(f"{SWEEP} --control sasa --strengths 1 --out report.html".split()))
    assert "Four, at last" in Path("report.html").read_text(encoding="utf-8")


def test_an_error_names_the_way_to_mend_it(cli, llama):
    assert "with --control-label" in cli(f"{SWEEP} --control classifier --control-label joy", fails=True)
    steerx.ARGS(llama, tiny_tokenizer(), len).save("function")
    assert "to steerx.load as scorer=" in cli(f"{SWEEP} --control function", fails=True)
