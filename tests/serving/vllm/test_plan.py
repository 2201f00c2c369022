"""The parts of the plugin that need no vLLM."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import steerx
from steerx.hooks.steering import Steering
from steerx.serving.errors import RequestError
from steerx.serving.vllm import plugin
from steerx.serving.vllm.controls import plan_for, read_again, read_control, read_settings
from steerx.serving.vllm.slots import TokenSlots
from tests.helpers.oracle import random_probe
from tests.serving.vllm.helpers import WIDTH, vector


@pytest.fixture(scope="module")
def shelf(shelves):
    return shelves("llama")


@pytest.fixture(scope="module")
def plan(shelf):
    return plan_for("plain", *read_settings({"controls": shelf.paths}))


def salt(plan, name, length=10, own=None):
    return plan.salt(SimpleNamespace(extra_args={"steerx": name}), length, own)


def test_a_name_gives_multiples_of_the_saved_strengths(plan):
    assert plan.chosen("head:-2+add:0.5+cap:0") == [("head", -1.0), ("add", pytest.approx(0.4))]
    assert plan.chosen("plain") == []


@pytest.mark.parametrize("name", ["none", "add:nan", "add:5", "cap:1.5", "out:-1", "", 1, None, ["add"]])
def test_a_name_that_a_worker_could_not_run_is_refused(plan, name):
    with pytest.raises(RequestError):
        plan.chosen(name)


def test_salts_are_equal_only_where_keys_and_values_are(plan):
    names = "plain", "add", "add:0.5", "cap", "add+cap", "cap+add"
    assert len({salt(plan, name) for name in names}) == len(names)
    assert salt(plan, "head+add:1.0") == salt(plan, "add") != salt(plan, "add", own="mine")
    assert (salt(plan, "head"), salt(plan, "plain", own="mine")) == (None, "mine")
    assert salt(plan, "plain", own=salt(plan, "add")) != salt(plan, "add")
    varies = {name for name in plan.controls if salt(plan, name, 10) != salt(plan, name, 11)}
    assert varies == {"response", "prompt", "last"}


@pytest.mark.parametrize("length", [1, 4])
def test_each_token_gets_its_rules_strength_however_a_text_is_cut(length):
    rules = {
        "all": range(12),
        "prompt": range(length),
        "response": range(length - 1, 12),
        (-2, 1, 7, 10**9): [length - 2, 1, 7],
    }
    slots = TokenSlots(3, 5, [Steering((), torch.tensor(1.0), rule) for rule in rules])
    slots.set(0, [(1, 9.0), (3, 9.0)], 6, 12)
    slots.set(0, [(0, 2.0)], 3, 12)  # the slot's next request
    slots.set(2, [(choice, 0.5) for choice in range(4)], length, 12)
    expected = np.array([[0.5 * (at in acts) for acts in rules.values()] + [0] for at in range(12)])
    for start in range(12):
        for count in range(1, 13 - start):
            bounds = np.array([0, 1, 1 + count])
            rows = slots.tokens(np.array([0, 2]), np.array([0, start]), bounds, count + 2)
            assert rows.strengths.tolist() == [[2, 0, 0, 0, 0], *expected[start:][:count].tolist(), [0] * 5]
            assert rows.choices.tolist() == [[0, -1, -1, -1, -1], *[[0, 1, 2, 3, -1]] * count, [-1] * 5]


def test_a_processor_is_refused_with_the_command_that_mends_it(shelf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steerx.SASA(shelf.model, random_probe(width=WIDTH)).save("very happy/")
    with pytest.raises(ValueError, match="steerx distill 'very happy' --out 'very happy-fast'"):
        read_control("very happy")


def test_controls_that_act_only_sometimes_are_refused(shelf, tmp_path):
    texts = ([f"{word} {count}" for count in range(12)] for word in ("yes", "no"))
    vector(0, [0]).when(steerx.Probe.fit(shelf.model, shelf.tokenizer, *texts)).save(tmp_path / "gate")
    shelf.catalogue.controls["head"].only("answer", shelf.tokenizer).save(tmp_path / "only")
    for name in "gate", "only":
        with pytest.raises(ValueError, match="only on some prompts or parts"):
            read_control(str(tmp_path / name))


def test_a_file_that_changes_while_the_engine_starts_is_refused(shelf, tmp_path):
    path = shutil.copy(shelf.paths["add"], tmp_path)
    plan = plan_for("plain", *read_settings({"controls": {"add": path}}))
    shutil.copy(shelf.paths["cap"], path)
    with pytest.raises(ValueError, match="not the file"):
        read_again(plan)


@pytest.mark.parametrize(
    "settings",
    [
        None,
        {},
        {"controls": ["french"]},
        {"controls": {"french": 1}},
        {"controls": {}, "strength": 1},
        {"controls": {}, "max_strength": "4"},
        {"controls": {}, "max_controls": 1.5},
        {"controls": {}, "allow_transfer": "no"},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises((ValueError, TypeError), match=r"steerx|must be"):
        read_settings(settings)


def test_the_extra_installs_the_version_that_the_plugin_takes():
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert re.findall(r'"vllm==(.*?)"', project) == [plugin.VERSION]
