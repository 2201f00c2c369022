"""Pushing to a mock hub, and loading from it."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

import steerx
from steerx._support import storage
from steerx.controls.sharing import push
from tests.controls.helpers import calibrated_probe, composed_vector, scores_of
from tests.helpers.hub import digest
from tests.helpers.models import tiny_model

TEXTS = ["secret plans", "secret sauce", "secret door"], ["hidden costs", "hidden fees", "hidden room"]


@pytest.fixture
def local(tmp_path):
    """A model in a folder whose name is nobody's business."""
    tiny_model("llama").save_pretrained(tmp_path / "confidential")
    return type(tiny_model("llama")).from_pretrained(tmp_path / "confidential")


def assert_private(hub, *words):
    for content in (content for files in hub.repos.values() for content in files.values()):
        assert not [word for word in words if word.encode() in content]


@pytest.mark.parametrize("kind", ["vector", "sasa", "gate"])
def test_a_control_comes_back_without_paths_or_examples(kind, hub, local, tokenizer, tmp_path):
    probe = steerx.Probe.fit(local, tokenizer, *TEXTS)
    vector = steerx.SteeringVector.fit(local, tokenizer, *TEXTS)
    control = {"vector": vector, "sasa": steerx.SASA(local, probe), "gate": vector.when(probe)}[kind]
    assert control.push_to_hub("ann/joy") == f"{hub.url}/ann/joy"
    assert {*hub.repos["ann/joy"]} == {"README.md", "control.safetensors"} and hub.private["ann/joy"]
    assert_private(hub, "confidential", tmp_path.name, "secret", *TEXTS[1])
    loaded = steerx.load("ann/joy", local, tokenizer)
    assert type(loaded) is type(control) and loaded.strength == control.strength
    torch.testing.assert_close(loaded.state(tmp_path).tensors, control.state(tmp_path).tensors)
    with pytest.raises(ValueError, match="their weights differ"):
        steerx.load("ann/joy", tiny_model("llama", seed=1), tokenizer)


def test_a_scorers_folder_stays_here_also_from_an_old_file(hub, model, tokenizer, classifier, tmp_path):
    fudge = steerx.FUDGE(model, tokenizer, classifier)
    with pytest.warns(UserWarning, match="must pass scorer="):
        fudge.push_to_hub("ann/new")
    state = fudge.state(tmp_path)
    state.settings["scorer"] |= {"name": str(classifier), "relative": f"../{classifier.name}"}
    storage.save(tmp_path / "old", "processor", 1, state.tensors, json.loads(json.dumps(state.settings)))
    with pytest.warns(UserWarning, match="must pass scorer="):
        push(tmp_path / "old", "ann/old")
    assert_private(hub, classifier.name)
    loaded = steerx.load("ann/old", model, tokenizer, scorer=classifier)
    torch.testing.assert_close(scores_of(loaded, model), scores_of(fudge, model))


def test_the_card_shows_text_as_text(hub, local):
    words = "<script>alert(1)</script> ![x](y) **bold** ``` &amp; | # ---"
    composed_vector(local).push_to_hub("ann/joy", description=words, base_model="bob/llama", private=False)
    card = ModelCard(hub.repos["ann/joy"]["README.md"].decode())
    assert card.data.base_model == steerx.controls.describe("ann/joy")["model"]["name"] == "bob/llama"
    tokens = MarkdownIt().parse(card.text)
    inline = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in inline} == {"text"} and words in [part.content for part in inline]
    assert json.loads(tokens[-1].content)["strength"] == -2.5 and not hub.private["ann/joy"]


def test_pushing_again_keeps_revisions_and_a_card_of_ones_own(hub, model, monkeypatch):
    vector = composed_vector(model)
    vector.push_to_hub("ann/joy")
    first = digest(hub.repos["ann/joy"])
    assert steerx.load("ann/joy", model).strength == -2.5
    vector.with_strength(7).push_to_hub("ann/joy")
    assert b'"strength": 7' in hub.repos["ann/joy"]["README.md"]
    hub.repos["ann/joy"]["README.md"] = b"Mine."
    vector.with_strength(8).push_to_hub("ann/joy")
    assert hub.repos["ann/joy"]["README.md"] == b"Mine."
    assert steerx.load("ann/joy", model).strength == 8
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [steerx.load(name, model).strength for name in ("ann/joy", f"ann/joy@{first}")] == [8, -2.5]


def test_a_mistyped_path_is_not_looked_up(hub, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("controls").mkdir()
    for path in "jyo", "controls/jyo", "./ann/joy", "ann/joy/", "out/joy.safetensors", Path("ann/joy"):
        with pytest.raises(FileNotFoundError, match="No such file"):
            steerx.load(path, model)
    assert not hub.asked
    hub.repos["ann/model"] = {"config.json": b"{}"}
    for name in "ann/jyo", "ann/model", "ann/model@v9":
        with pytest.raises(FileNotFoundError, match=f"{name}: there is no such folder.*hub has no control"):
            steerx.load(name, model)


def test_a_refused_push_makes_no_repository(hub, model):
    control = steerx.SASA(model, calibrated_probe(model))
    for repo_id, options in (
        ("joy", {}),
        ("a/b`c", {}),
        ("a/b.gguf", {}),
        ("a/b", {"base_model": "/my/model"}),
    ):
        with pytest.raises(ValueError, match="hub id"):
            control.push_to_hub(repo_id, **options)
    with pytest.raises(OSError, match="401"):
        control.push_to_hub("ann/joy", token="wrong")
    assert not hub.repos
