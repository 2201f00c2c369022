"""Caps, and the options that a vector carries into calls, files and arithmetic."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import steerx
from steerx import SteeringVector
from steerx._support import storage
from tests.helpers.graph import compare, device, graph  # noqa: F401 (device is a fixture)
from tests.helpers.models import tiny_tokenizer
from tests.helpers.oracle import prompts
from tests.vectors.helpers import random_vector

VECTOR = random_vector(blocks=[0, 1]).with_strength(4.0)
UNIT = VECTOR.directions[0] / VECTOR.directions[0].norm()
INPUTS = prompts(4, 4)
CARRIED = [
    {"positions": "response"},
    {"positions": [0, -1]},
    {"mode": "project_out"},
    {"mode": "cap", "threshold": {0: -1.0, 1: -2.5}, "positions": "prompt"},
]


@torch.no_grad()
def first_states(model, inputs=INPUTS):
    return model(**inputs, output_hidden_states=True).hidden_states[1]


def test_a_cap_lowers_only_what_lies_above_its_threshold(llama):
    plain = first_states(llama)
    along = plain @ UNIT
    threshold = float(along.median())
    with VECTOR.apply(llama, mode="cap", threshold=threshold):
        capped = first_states(llama)
    assert_close(capped, plain + (along.clamp(max=threshold) - along)[..., None] * UNIT)
    with VECTOR.apply(llama, [0.5, 0], mode="cap", threshold=threshold):
        assert_close(first_states(llama), torch.stack([(plain[0] + capped[0]) / 2, plain[1]]))


def test_the_threshold_is_a_percentile_of_ordinary_text(llama):
    tokenizer, texts = tiny_tokenizer(), ["The train is late.", " ", "Rain."]
    along = [first_states(llama, tokenizer(text, return_tensors="pt"))[0, 1:] @ UNIT for text in texts[::2]]
    capped = VECTOR.capped(llama, tokenizer, iter(texts), 80)
    assert capped.threshold[0] == pytest.approx(np.percentile(torch.cat(along), 80), abs=1e-4)
    assert (capped.mode, capped.strength, VECTOR.mode) == ("cap", 1.0, "add")
    for arguments, message in [
        (([" "],), "not blank"),
        (("text",), "texts must be a list"),
        ((texts, 101), "0 to 100"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            VECTOR.capped(llama, tokenizer, *arguments)


@pytest.mark.parametrize("options", CARRIED, ids=str)
def test_carried_options_act_as_a_control_and_after_loading(llama, tmp_path, options):
    def logprobs(control=None):
        return steerx.logprobs(
            llama, INPUTS["input_ids"], prompts(3, 3, seed=1)["input_ids"], control=control
        )

    with VECTOR.apply(llama, **options):
        expected = logprobs()
    assert not torch.allclose(expected, logprobs(VECTOR)) and not torch.allclose(expected, logprobs())
    vector, path = VECTOR.with_options(**options), tmp_path / "vector.safetensors"
    vector.save(path)
    for loaded in (vector, SteeringVector.load(path), steerx.load(path, llama)):
        assert loaded.options == vector.options and torch.equal(logprobs(loaded), expected)
    assert options.keys() <= steerx.controls.describe(path)["settings"].keys()
    with pytest.raises(ValueError, match="GGUF holds only vectors that are added at every position"):
        vector.save(tmp_path / "vector.gguf")


def test_only_a_vector_with_options_needs_the_new_format(tmp_path):
    for version, vector in [(1, VECTOR), (2, VECTOR.with_options(positions="prompt").with_strength(2))]:
        vector.save(tmp_path / "vector")
        assert storage.load(tmp_path / "vector", "vector", 2)[1]["format_version"] == version


def test_arithmetic_keeps_positions_and_refuses_what_no_vector_expresses():
    late, cap = VECTOR.with_options(positions="response"), VECTOR.with_options(mode="cap", threshold=1)
    assert (late - late / 2).positions == "response"
    for work in (lambda: late + VECTOR, lambda: cap + cap, lambda: VECTOR - cap, lambda: 2 * cap):
        with pytest.raises(ValueError, match="mode"):
            work()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "cap"}, "needs a threshold"),
        ({"threshold": 1.0}, "no effect in mode 'add'"),
        ({"mode": "cap", "threshold": {0: 1.0}}, "the vector's blocks"),
        ({"mode": "cap", "threshold": float("nan")}, "threshold must be finite"),
        ({"positions": []}, "positions must be one of"),
        ({"positions": [0.5]}, "must be an int"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        VECTOR.with_options(**options)


def test_a_share_is_checked_under_control_too(llama):
    with pytest.raises(ValueError, match="from 0 to 1"):
        steerx.generate(llama, **INPUTS, control=VECTOR.with_options(mode="project_out").with_strength(2))


def test_a_graph_holds_a_cap_and_the_prompts_last_positions(device, llama):  # noqa: F811
    for threshold in (-1.0, -4.0):
        with (
            VECTOR.apply(llama.to(device), mode="cap", threshold=threshold),
            VECTOR.apply(llama, positions=[-2]),
        ):
            compare(llama, prompts(4, 2), max_new_tokens=5)
    assert graph.capture.call_count == 1
