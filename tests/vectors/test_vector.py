"""Arithmetic and files."""

import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from steerx import SteeringVector
from steerx._support import storage
from steerx.hf.identity import ModelIdentity, identify
from steerx.vectors import Component, Dropped
from tests.helpers.models import tiny_model
from tests.helpers.oracle import prompts
from tests.vectors.helpers import logits_of, random_vector

# The content of version_1.safetensors.
VERSION_1 = SteeringVector(
    {1: torch.tensor([0.5, -1.0, 2.0]), 10: torch.tensor([3.0, 0.0, 0.25])},
    ModelIdentity("llama", "a model", 12, {"embeddings": [0.5, 0.25]}),
    [Component(7, 1.5, 0.75, 9.0, (" joy", "é"))],
    [Dropped(3, "off topic", 0.5, 2.0, (" food",))],
    strength=4.0,
)


def assert_same(actual, expected):
    assert_close(actual.directions, expected.directions, atol=0, rtol=0)
    assert {**vars(actual), "directions": None} == {**vars(expected), "directions": None}


def test_arithmetic_equals_nesting(llama):
    first, second = replace(random_vector(blocks=[0, 1]), strength=2), random_vector(1, blocks=[1])
    with first.apply(llama, 6.0), second.apply(llama, -0.5):
        expected = logits_of(llama, prompts(4))
    for vector in (3 * first - second / 2, sum([first * torch.tensor(3), -second * np.float32(0.5)])):
        with vector.apply(llama):
            assert_close(logits_of(llama, prompts(4)), expected)


def test_arithmetic_keeps_what_is_still_true():
    assert (-2 * VERSION_1).composition == (replace(VERSION_1.composition[0], weight=-3.0),)
    total = SteeringVector(VERSION_1.directions) + VERSION_1
    assert total.identity == VERSION_1.identity and total.composition == () and total.strength == 1


def test_vectors_of_different_models_do_not_combine():
    models = tiny_model("llama"), tiny_model("llama").bfloat16(), tiny_model("llama", seed=1)
    first, rounded, other = (replace(random_vector(), identity=identify(model)) for model in models)
    assert (first + rounded).identity == first.identity
    assert (replace(first, identity=ModelIdentity("llama")) + first).identity == first.identity
    for wrong in (other.identity, ModelIdentity("llama", depth=3), ModelIdentity("gpt2")):
        with pytest.raises(ValueError, match="different models"):
            first - replace(first, identity=wrong)
    with pytest.raises(ValueError, match="widths 32 and 8"):
        first + random_vector(width=8)
    for operation in (lambda: first + 1, lambda: first * first, lambda: first * "2"):
        with pytest.raises(TypeError):
            operation()


def test_it_copies_its_directions():
    source = torch.ones(3, requires_grad=True)
    vector = SteeringVector({np.int64(2): source})
    source.data.zero_()
    assert_close(vector.directions, {2: torch.ones(3)})
    assert repr(vector) == "SteeringVector(blocks=[2], width=3, strength=1)"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.ones(3)], "directions must be a dict"),
        ([{}], "one or more tensors"),
        ([{-1: torch.ones(3)}], "at least 0"),
        ([{0: torch.ones(3), 1: torch.ones(4)}], "one width"),
        ([{0: torch.ones(1, 3)}], r"directions\[0\] must have shape"),
        ([{0: torch.tensor([torch.nan])}], "must be finite"),
        ([{0: torch.ones(3)}, "gpt2"], "identity must be"),
        ([{0: torch.ones(3)}, None, [(1, 2.0)]], "composition must be"),
    ],
)
def test_bad_fields(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SteeringVector(*arguments)


def test_saving_and_a_version_1_file(tmp_path):
    assert_same(SteeringVector.load(Path(__file__).with_name("version_1.safetensors")), VERSION_1)
    for vector in (VERSION_1, random_vector()):
        vector.save(tmp_path / "vector", strength=-2)
        assert_same(SteeringVector.load(tmp_path / "vector"), replace(vector, strength=-2))


def test_an_export_is_a_control_vector_that_includes_the_strength(tmp_path):
    VERSION_1.save(tmp_path / "v.GGUF")
    reader = gguf.GGUFReader(tmp_path / "v.GGUF")
    assert {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF")} == {
        "general.architecture": "controlvector",
        "controlvector.model_hint": "llama",
        "controlvector.layer_count": 2,
    }
    assert [(t.name, t.tensor_type.name, t.data.tolist()) for t in reader.tensors] == [
        ("direction.1", "F32", [2.0, -4.0, 8.0]),
        ("direction.10", "F32", [12.0, 0.0, 1.0]),
    ]
    expected = SteeringVector((4 * VERSION_1).directions, ModelIdentity("llama"))
    assert_same(SteeringVector.load((tmp_path / "v.GGUF").rename(tmp_path / "renamed")), expected)
    random_vector(blocks=[1]).save(tmp_path / "unnamed.gguf")
    assert_same(SteeringVector.load(tmp_path / "unnamed.gguf"), random_vector(blocks=[1]))


def test_block_0_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="block 0"):
        random_vector(blocks=[0, 1]).save(tmp_path / "v.gguf")
    assert not list(tmp_path.iterdir())


def test_without_the_gguf_package(tmp_path, monkeypatch):
    VERSION_1.save(tmp_path / "v.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    for action in (VERSION_1.save, SteeringVector.load):
        with pytest.raises(ImportError, match=r"steerx\[gguf\]"):
            action(tmp_path / "v.gguf")


@pytest.mark.parametrize(
    ("architecture", "name", "array", "message"),
    [
        ("llama", "direction.1", np.ones(3, "f4"), "architecture is 'llama'"),
        ("controlvector", "direction.0", np.ones(3, "f4"), "direction.0"),
        ("controlvector", "direction.1x", np.ones(3, "f4"), "not named direction.N"),
        ("controlvector", "direction.1", np.ones(3, "f2"), "F16, not F32"),
        ("controlvector", "direction.1", np.ones((2, 3), "f4"), "must have shape"),
        ("controlvector", "direction.1", np.full(3, np.inf, "f4"), "must be finite"),
    ],
)
def test_gguf_files_that_are_no_control_vector(tmp_path, architecture, name, array, message):
    writer = gguf.GGUFWriter(tmp_path / "v.gguf", architecture)
    writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(ValueError, match=f"v.gguf: .*{message}"):
        SteeringVector.load(tmp_path / "v.gguf")


@pytest.mark.parametrize("name", ["v.safetensors", "v.gguf"])
def test_truncated_files(tmp_path, name):
    path = tmp_path / name
    random_vector(blocks=[1, 2]).save(path)
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="cannot load a vector"):
            SteeringVector.load(path)


def test_other_files(tmp_path, probe):
    probe.save(tmp_path / "probe")
    storage.save(tmp_path / "newer", "vector", 3, {}, {})
    for name, message in [("probe", "holds a probe"), ("newer", "upgrade steerx"), ("missing", "missing")]:
        with pytest.raises((ValueError, OSError), match=message):
            SteeringVector.load(tmp_path / name)


def test_a_vector_made_in_inference_mode_lets_gradients_through():
    model = tiny_model("llama")
    with torch.inference_mode():
        vector = random_vector()
    with vector.apply(model):
        model(**prompts(4)).logits.sum().backward()
    assert model.get_input_embeddings().weight.grad.any()


def test_allow_transfer_is_true_or_false(llama):
    with pytest.raises(TypeError, match="allow_transfer"):
        random_vector().check_model(llama, "no")
