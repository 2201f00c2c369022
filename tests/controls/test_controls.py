import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import steerx
from steerx import ARGS, FUDGE, RAD, SASA, Scorer, ValueGuidance
from steerx.controls import CONTROL_FILE, describe
from tests.controls.helpers import calibrated_probe, composed_vector, length, parity, save_pair, scores_of
from tests.helpers.models import tiny_model
from tests.helpers.oracle import random_probe
from tests.helpers.scorers import causal, encoder

FIXTURES = Path(__file__).parent / "version_1"

# Each takes the model, its tokenizer and a classifier's folder. No setting is left at its default in all.
CONTROLS = {
    "sasa": lambda m, t, c: SASA(m, calibrated_probe(m), -3.0, 7, normalize="minmax", chunk_size=3),
    "sasa_nucleus": lambda m, t, c: SASA(
        m,
        random_probe(),
        np.float32(2),
        top_p=0.5,
        max_candidates=None,
        invert=True,
        mask_non_candidates=True,
    ),
    "sasa_betas": lambda m, t, c: SASA(
        m, random_probe(), torch.tensor([1.5, -4.0], dtype=torch.float64), None
    ),
    "fudge": lambda m, t, c: FUDGE(m, t, c, "negative", 2.0, 5, invert=True, include_prompt=False),
    "args": lambda m, t, c: ARGS(m, t, str(c), 1, torch.tensor(0.5), chunk_size=2, normalize="center"),
    "rad": lambda m, t, c: RAD(m, t, c, "POSITIVE", top_k=4, returns="logit", invert=True),
    "rad_function": lambda m, t, c: RAD(m, t, length),
    "fudge_function": lambda m, t, c: FUDGE(m, t, length, returns="probability"),
    "prefix": lambda m, t, c: FUDGE(m, t, steerx.PrefixScorer(m, t, calibrated_probe(m)), top_k=6),
    "margin": lambda m, t, c: ValueGuidance(steerx.MarginValue(m, random_probe()), 2.0),
    "reward": lambda m, t, c: ValueGuidance(steerx.RewardValue(t, Scorer(c, 0), probability=True), top_k=3),
    "own_value": lambda m, t, c: ValueGuidance(parity, 3.0, top_p=0.9, max_candidates=9),
    "vector": lambda m, t, c: composed_vector(m),
}
AGAIN = {
    "rad_function": {"scorer": length},
    "fudge_function": {"scorer": length},
    "own_value": {"value": parity},
}


def plain_attributes(thing):
    simple = bool | int | float | str | np.floating | torch.Tensor | None
    found = {
        name: value for name, value in getattr(thing, "__dict__", {}).items() if isinstance(value, simple)
    }
    return {name: (v.dtype, v.tolist()) if torch.is_tensor(v) else v for name, v in found.items()}


@pytest.mark.parametrize("name", CONTROLS)
def test_round_trip(model, tokenizer, classifier, tmp_path, name):
    control = CONTROLS[name](model, tokenizer, classifier)
    control.save(tmp_path / "file")
    loaded = steerx.load(tmp_path / "file", model, tokenizer, **AGAIN.get(name, {}))
    description = describe(tmp_path / "file")
    (tmp_path / "file").write_bytes(b"")  # nothing may still be mapped from it
    assert type(loaded) is type(control) and plain_attributes(loaded) == plain_attributes(control)
    assert torch.equal(scores_of(loaded, model), scores_of(control, model))
    assert json.loads(json.dumps(description)) == description
    if name == "vector":
        assert (loaded.composition, loaded.dropped) == (control.composition, control.dropped)
    else:
        assert type(loaded.value) is type(control.value)
        assert plain_attributes(loaded.value) == plain_attributes(control.value)


@pytest.mark.parametrize(
    "name", ["sasa", "sasa_betas", "fudge", "args", "rad_function", "prefix", "own_value"]
)
def test_version_1_files_stay_readable(model, tokenizer, classifier, name):
    # Another processor may draw other random weights, in the last bit, than those behind the files' digests.
    control = CONTROLS[name](model, tokenizer, classifier)
    again = {"fudge": {"scorer": classifier}, "args": {"scorer": classifier}, **AGAIN}.get(name, {})
    again = {"scorer": (model, tokenizer)} if name == "prefix" else again
    loaded = steerx.load(FIXTURES / f"{name}.safetensors", model, tokenizer, allow_transfer=True, **again)
    assert type(loaded) is type(control)
    torch.testing.assert_close(scores_of(loaded, model), scores_of(control, model))


def test_the_digest_of_version_1_stays_the_same(model, tokenizer):
    loaded = steerx.load(FIXTURES / "with_scorer", model, tokenizer)
    assert loaded.value.scorer.model.name == str((FIXTURES / "with_scorer" / "scorer").resolve())


def test_descriptions(model):
    assert describe(FIXTURES / "fudge.safetensors") == {
        "kind": "FUDGE",
        "settings": {
            "beta": 2.0,
            "top_k": 5,
            "top_p": None,
            "max_candidates": None,
            "normalize": "none",
            "invert": False,
            "mask_non_candidates": True,
            "value": {
                "kind": "classifier",
                "include_prompt": False,
                "chat": False,
                "chunk_size": None,
                "invert": True,
            },
            "scorer": {"name": None, "label": "NEGATIVE", "returns": "logits"},
        },
        "model": {"name": None, "type": "llama", "depth": 2},
        "composition": [],
        "dropped": [],
    }


@pytest.mark.parametrize("name", ["sasa", "vector"])
@pytest.mark.parametrize("folder", ["", "new/folder/"])
def test_a_folder_stands_for_its_control(model, tmp_path, name, folder):
    control = CONTROLS[name](model, None, None)
    with pytest.raises(FileNotFoundError, match="holds no control"):
        steerx.load(tmp_path, model)
    control.save(f"{tmp_path}/{folder}")
    assert [path.name for path in (tmp_path / folder).iterdir()] == [CONTROL_FILE]
    assert torch.equal(scores_of(steerx.load(tmp_path / folder, model), model), scores_of(control, model))


def test_probes_and_gguf(model, tmp_path):
    probe, vector = random_probe(normalize="center"), composed_vector(model)
    probe.save(tmp_path / "probe")
    vector.save(tmp_path / "v.gguf")
    for name, control in (("probe", SASA(model, probe)), ("v.gguf", vector)):
        torch.testing.assert_close(
            scores_of(steerx.load(tmp_path / name, model), model), scores_of(control, model)
        )
    assert [describe(tmp_path / name)["kind"] for name in ("probe", "v.gguf")] == ["probe", "vector"]


@pytest.mark.parametrize("name", ["sasa", "sasa_nucleus", "rad_function", "margin", "vector"])
def test_another_model_is_refused_unless_the_transfer_is_meant(model, tokenizer, tmp_path, name):
    CONTROLS[name](model, tokenizer, None).save(tmp_path)
    other, again = tiny_model("llama", seed=1), AGAIN.get(name, {})
    with pytest.raises(ValueError, match=r"was made for .* their weights differ"):
        steerx.load(tmp_path, other, tokenizer, **again)
    moved = steerx.load(tmp_path, other, tokenizer, allow_transfer=True, **again)
    moved.save(tmp_path)  # now it is the other model's
    assert torch.equal(
        scores_of(steerx.load(tmp_path, other, tokenizer, **again), other), scores_of(moved, other)
    )


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("rad_function", {}, "a Python function.*scorer="),
        ("rad_function", {"scorer": length, "tokenizer": None}, "pass the model's tokenizer"),
        ("fudge_function", {"scorer": Scorer(length, returns="logit")}, "returns='probability'"),
        ("own_value", {}, "a Python function.*value="),
        ("sasa", {"scorer": length}, "has no scorer"),
        ("vector", {"value": parity}, "leave value= out"),
        (
            "fudge",
            {"scorer": encoder({0: "POSITIVE", 1: "NEGATIVE"})},
            "not the scorer that it was saved with",
        ),
    ],
)
def test_what_must_and_must_not_be_passed_again(
    model, tokenizer, classifier, tmp_path, name, arguments, message
):
    CONTROLS[name](model, tokenizer, classifier).save(tmp_path)
    with pytest.raises(ValueError, match=message):
        steerx.load(tmp_path, model, **{"tokenizer": tokenizer, **arguments})


def test_a_subclass_is_not_saved_as_something_else(tmp_path):
    class Mine(ValueGuidance):
        pass

    with pytest.raises(TypeError, match="Mine is a subclass"):
        Mine(parity).save(tmp_path)


def test_a_scorers_folder_is_found_from_anywhere_and_after_a_move(
    model, tokenizer, classifier, tmp_path, monkeypatch
):
    shutil.copytree(classifier, tmp_path / "project" / "scorer")
    monkeypatch.chdir(tmp_path / "project")
    control = FUDGE(model, tokenizer, "scorer", top_k=3)
    monkeypatch.chdir(tmp_path)
    control.save("project/control")

    def loads(path, **again):
        return torch.equal(
            scores_of(steerx.load(path, model, tokenizer, **again), model), scores_of(control, model)
        )

    assert loads("project/control")
    assert tmp_path.name.encode() not in (tmp_path / "project" / "control").read_bytes()
    shutil.copy("project/control", "alone")
    shutil.move("project", "moved")
    assert loads("moved/control")
    with pytest.raises(FileNotFoundError, match=r"no longer in .*scorer="):
        loads("alone")
    assert loads("alone", scorer="moved/scorer")


@pytest.mark.parametrize("change", ["weight", "template", "unnamed"])
def test_a_scorer_never_comes_back_as_another(model, tokenizer, tmp_path, change):
    reward, its_tokenizer = causal()
    if change != "unnamed":
        reward = type(reward).from_pretrained(save_pair((reward, its_tokenizer), tmp_path / "reward"))
    if change == "weight":
        reward.get_input_embeddings().weight.data[101, 3] += 1e-3
    if change == "template":
        its_tokenizer.chat_template = tokenizer.chat_template
    control = ARGS(model, tokenizer, (reward, its_tokenizer), 0, top_k=3)
    control.save(tmp_path)
    with pytest.raises(ValueError, match=r"(without a name|not the scorer that).*scorer="):
        steerx.load(tmp_path, model, tokenizer, allow_transfer=True)
    loaded = steerx.load(tmp_path, model, tokenizer, scorer=control.value.scorer)
    assert torch.equal(scores_of(loaded, model), scores_of(control, model))


def test_a_side_model_comes_back_by_name_in_its_dtype(model, tokenizer, tmp_path):
    side = tiny_model("gpt2")
    side = type(side).from_pretrained(save_pair((side, tokenizer), tmp_path / "side"), dtype=torch.bfloat16)
    control = RAD(model, tokenizer, steerx.PrefixScorer(side, tokenizer, calibrated_probe(side)), top_k=3)
    control.save(tmp_path)
    assert torch.equal(scores_of(steerx.load(tmp_path, model, tokenizer), model), scores_of(control, model))


def test_code_in_a_scorers_folder_is_not_run(model, tokenizer, classifier, tmp_path, monkeypatch):
    folder = shutil.copytree(classifier, tmp_path / "scorer")
    FUDGE(model, tokenizer, folder).save(tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    with pytest.raises(OSError, match="custom code"):
        steerx.load(tmp_path, model, tokenizer)
    assert not (tmp_path / "ran").exists()


@pytest.mark.hub
def test_a_scorer_from_the_hub(model, tokenizer, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    control = FUDGE(model, tokenizer, name, top_k=3)
    control.save(tmp_path)
    assert describe(tmp_path)["settings"]["scorer"]["name"] == name
    assert torch.equal(scores_of(steerx.load(tmp_path, model, tokenizer), model), scores_of(control, model))
