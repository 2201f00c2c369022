"""Bulk runs that are repeated, moved, or started twice."""

import shutil
from pathlib import Path

import pytest

from steerx.cli import journal
from tests.helpers.models import tiny_model
from tests.helpers.scorers import encoder

BULK = "generate --prompts prompts.txt --tokens 2 --batch-size 2 --out out.jsonl --json"
ROW = {"text": "a"}


def keep_rows(count, then=b""):
    out = Path("out.jsonl")
    whole = out.read_bytes()
    out.write_bytes(b"".join(whole.splitlines(keepends=True)[:count]) + then)
    return whole


@pytest.mark.parametrize(("count", "then"), [(2, b""), (2, b"notes\n"), (5, b"notes\n")])
def test_force_keeps_the_runs_own_rows(cli, count, then):
    cli(f"{BULK} --model base --force")
    whole = keep_rows(count, then)
    assert cli(f"{BULK} --model base --force")["new"] == 5 - count
    assert Path("out.jsonl").read_bytes() == whole


def test_a_run_knows_its_models_by_their_content(cli):
    cli(f"{BULK} --model base --control classifier")
    whole = keep_rows(2)
    shutil.move("base", "moved"), shutil.move("classifier", "scorer")
    again = f"{BULK} --model moved --control scorer"
    assert cli(again)["new"] == 3 and keep_rows(2) == whole

    shutil.copytree("moved", "base")
    model = tiny_model("llama")
    model.model.layers[1].mlp.up_proj.weight.data[1, 1] += 1e-3
    model.save_pretrained("moved")
    assert "with another model" in cli(again, fails=True)
    model = tiny_model("llama")
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained("moved")
    assert "with another model" in cli(again, fails=True)
    encoder({0: "POSITIVE", 1: "NEGATIVE"})[0].save_pretrained("scorer")
    assert "with another model" in cli(f"{BULK} --model base --control scorer", fails=True)


@pytest.mark.parametrize("force", [False, True])
def test_rows_that_came_after_a_run_began_are_not_lost(tmp_path, force):
    path = tmp_path / "out.jsonl"
    slow, quick = (journal.open_journal(path, run, force) for run in "ab")
    journal.write(quick, [ROW])
    with pytest.raises(FileExistsError, match="another run"):
        journal.write(slow, [ROW])
    assert journal.open_journal(path, "b", False).done == 1


@pytest.mark.parametrize("run", "ab")
def test_a_file_that_is_being_written_is_not_taken(tmp_path, run):
    path = tmp_path / "out.jsonl"

    def rows():
        yield ROW
        with pytest.raises(FileExistsError, match="another run"):
            journal.write(journal.open_journal(path, run, True), [ROW])
        yield ROW

    journal.write(journal.open_journal(path, "a", False), rows())
    assert journal.open_journal(path, "a", False).done == 2
