import json
import shlex
import shutil

import pytest

import steerx
from steerx.cli import main
from tests.cli.helpers import NEGATIVES, POSITIVES, PROMPTS
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.scorers import encoder


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """One model with and without a chat template, a classifier, two controls, examples and prompts."""
    path, model, tokenizer = tmp_path_factory.mktemp("shelf"), tiny_model("llama"), tiny_tokenizer("right")
    probe = steerx.Probe.fit(model, tokenizer, POSITIVES, NEGATIVES)
    steerx.SASA(model, probe, beta=30).save(f"{path}/sasa/")
    steerx.SteeringVector.fit(model, tokenizer, POSITIVES, NEGATIVES).save(path / "vector", strength=9)
    for name in "chat", "base":
        model.save_pretrained(path / name)
        tokenizer.save_pretrained(path / name)
        tokenizer.chat_template = tokenizer.pad_token = None
    for part in encoder():
        part.save_pretrained(path / "classifier")
    rows = [f"{text},{label}" for label, texts in (("yes", POSITIVES), ("no", NEGATIVES)) for text in texts]
    (path / "data.csv").write_text("\n".join(["text,label", *rows]))
    (path / "prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    return path


@pytest.fixture
def cli(shelf, tmp_path, monkeypatch, capsys):
    """Run a command in a copy of the shelf. Gives stdout, parsed under --json, or the expected error."""
    shutil.copytree(shelf, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(command, fails=False):
        capsys.readouterr()
        status = main(shlex.split(command))
        out, run.err = capsys.readouterr()
        assert status == int(fails), run.err
        if fails:
            (error,) = (line for line in run.err.splitlines(True) if not line.endswith(" ...\n"))  # stages
            assert error.startswith("steerx: error: ")
            return error
        return json.loads(out) if "--json" in command else out

    return run
