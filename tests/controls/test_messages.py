"""Truncated, mismatched and newer files and an unreachable hub: one line that names what and why."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import steerx
from steerx._support import storage
from steerx._support.extras import require
from steerx.saelogits.judges import ChatJudge, EntailmentJudge
from tests.controls.helpers import composed_vector, save_pair
from tests.helpers.oracle import random_probe

NAMED = {
    "scorer": lambda name: steerx.Scorer(name, 0),
    "entailment": lambda name: EntailmentJudge(name).load(),
    "chat": ChatJudge,
}


@contextmanager
def refused(name, cause, error=ValueError):
    with pytest.raises(error, match=cause) as caught:
        yield
    assert str(name) in str(caught.value) and "\n" not in str(caught.value)


@pytest.fixture(params=["probe", "vector", "processor"])
def saved(request, model, tmp_path):
    """A file, and every way to read it."""
    thing, own = {
        "probe": (random_probe(), [steerx.Probe.load]),
        "vector": (composed_vector(model), [steerx.SteeringVector.load]),
        "processor": (steerx.SASA(model, random_probe()), []),
    }[request.param]
    thing.save(tmp_path / "file")
    return tmp_path / "file", [*own, steerx.controls.describe, lambda path: steerx.load(path, model)]


def test_truncated(saved):
    path, readers = saved
    whole = path.read_bytes()
    for size in (0, 5, 9, 100, len(whole) - 1):
        path.write_bytes(whole[:size])
        for read in readers:
            with refused(path, "truncated"):
                read(path)


def test_newer(saved):
    path, readers = saved
    kind = storage.kind_of(path)
    storage.save(path, kind, 3, {}, {})
    for read in readers:
        with refused(path, "format_version is 3 .* upgrade steerx"):
            read(path)


def test_a_kind_of_the_future(model, tmp_path):
    storage.save(tmp_path / "file", "adapter", 1, {}, {})
    with refused(tmp_path, "'adapter' is unknown; upgrade steerx"):
        steerx.load(tmp_path / "file", model)


def test_a_processor_is_no_vector_and_gives_only_its_own_probe(model, tmp_path):
    steerx.SASA(model, random_probe()).save(tmp_path / "file")
    with refused(tmp_path, "it holds a processor"):
        steerx.SteeringVector.load(tmp_path / "file")
    assert steerx.Probe.load(tmp_path / "file").weight.equal(random_probe().weight)
    steerx.ValueGuidance(lambda step: step.candidate_ids).save(tmp_path / "file")
    with refused(tmp_path, "it holds a processor without a probe"):
        steerx.Probe.load(tmp_path / "file")


def cut(file):
    file.write_bytes(file.read_bytes()[:100])


def edit(**changes):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("user", NAMED)
@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", cut, "weights are truncated"),
        ("config.json", cut, "not a valid JSON"),
        ("config.json", edit(intermediate_size=24), "do not have the sizes"),
        ("config.json", edit(model_type="future"), "model type `future`"),
        ("tokenizer.json", cut, "cannot load the tokenizer"),
        ("tokenizer.json", Path.unlink, "has no tokenizer files|cannot load the tokenizer"),
        ("", shutil.rmtree, "no such folder"),
    ],
)
def test_a_damaged_scorer_or_judge(model, tokenizer, classifier, tmp_path, user, file, damage, cause):
    folder = tmp_path / "model"
    save_pair((model, tokenizer), folder) if user == "chat" else shutil.copytree(classifier, folder)
    damage(folder / file)
    with refused(folder, cause, (OSError, ValueError)):
        NAMED[user](str(folder))


@pytest.mark.parametrize("user", [*NAMED, "sae", "control"])
def test_an_unreachable_hub(offline, model, tokenizer, classifier, tmp_path, user):
    def control(name):
        fudge = steerx.FUDGE(model, tokenizer, classifier)
        fudge.value.scorer.model.name = name
        fudge.save(tmp_path)
        steerx.load(tmp_path, model, tokenizer)

    with refused("owner/absent", "couldn't connect|out of reach", OSError):
        {**NAMED, "sae": steerx.SAE.load, "control": control}[user]("owner/absent")


def test_a_missing_extra():
    assert require("json.decoder", "json") is json.decoder
    with refused("steerx_absent", r"pip install 'steerx\[plots\]'", ImportError):
        require("steerx_absent.pyplot", "plots")
