import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from steerx import Probe
from steerx._support import storage
from steerx.hf.identity import ModelIdentity
from steerx.hf.structure import Site
from tests.helpers.models import WIDTH, tiny_model

WEIGHT, MIDPOINT = torch.linspace(-1, 2, WIDTH), torch.linspace(3, 1, WIDTH)


def write_directory(path, weight=WEIGHT, **changes):
    settings = {
        "format_version": 1,
        "polarity": "positives_high",
        "model_type": "gpt2",
        "location": "layer_output",
        "pooling": "last",
        "layer_ids": [1],
        "weight_layer_ids": [0, 1],
        "bias": -0.25,
        "meta": {"prompt_format": "chat_prompt"},
    }
    path.mkdir()
    (path / "probe.json").write_text(json.dumps({**settings, **changes}))
    save_file({"weights.0": torch.zeros(WIDTH), "weights.1": weight}, path / "probe.safetensors")
    return path


def write_single_file(path, direction, midpoint):
    if path.suffix == ".pt":
        torch.save({"wv": direction, "mu_mu": midpoint}, path)
    else:
        path.write_text(json.dumps({"direction": direction.tolist(), "midpoint": midpoint.tolist()}))
    return path


def assert_refused(path, message=None):
    with pytest.raises(ValueError, match=message) as caught:
        Probe.load(path)
    assert str(caught.value).startswith(f"cannot load a probe from {path}: ")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["mood", "mood.safetensors", "mood.probe", "mood.pt"])
def test_round_trip_through_one_file_at_the_path_given(probe, tmp_path, name):
    probe.save(str(tmp_path / name))
    loaded = Probe.load(str(tmp_path / name))
    assert os.listdir(tmp_path) == [name]
    assert torch.equal(load_file(tmp_path / name)["weight"], probe.weight)
    assert torch.equal(loaded.weight, probe.weight)
    assert {**vars(loaded), "weight": None} == {**vars(probe), "weight": None}


def test_a_loaded_probe_outlives_its_file(tmp_path):
    Probe(WEIGHT, 1.0, Site("final_norm")).save(tmp_path / "probe")
    loaded = Probe.load(tmp_path / "probe")
    (tmp_path / "probe").write_bytes(b"")
    assert torch.equal(loaded.weight, WEIGHT)
    assert (loaded.identity, loaded.log_odds_scale) == (None, None)


def test_version_1_files_stay_readable():
    probe = Probe.load(Path(__file__).with_name("version_1.safetensors"))
    assert probe.weight.tolist() == [0.5, -1.0, 2.0, 0.25]
    assert (probe.bias, probe.site, probe.normalize) == (-0.75, Site("block_output", 1), "center")
    assert (probe.log_odds_scale, probe.prompt_format) == (3.5, "chat_completion")
    assert probe.identity == ModelIdentity("gpt2", "tiny", 2, {"embeddings": (0.125, -0.5)})


@pytest.mark.parametrize(
    ("location", "kind"), [("layer_output", "block_output"), ("layer_input", "block_input")]
)
def test_toolkit_directory(model, tmp_path, location, kind):
    probe = Probe.load(write_directory(tmp_path / "named.probe", location=location))
    assert torch.equal(probe.weight, WEIGHT)
    assert (probe.bias, probe.site, probe.normalize) == (-0.25, Site(kind, 1), "softmax")
    assert probe.prompt_format == "chat_prompt"
    probe.check_model(model)
    with pytest.raises(ValueError, match=r"gpt2.*llama.*allow_transfer=True"):
        probe.check_model(tiny_model("llama"))


@pytest.mark.parametrize("model_type", ["gemma3", "gemma3_text", "unknown"])
def test_the_types_that_the_toolkit_records_for_a_multimodal_model(tmp_path, model_type):
    probe = Probe.load(write_directory(tmp_path / "probe", model_type=model_type, meta={}))
    assert probe.check_model(tiny_model("gemma3_multimodal")) is None


@pytest.mark.parametrize("shape", [(WIDTH,), (1, WIDTH), (WIDTH, 1)])
@pytest.mark.parametrize("name", ["old.probe", "old.pt"])
def test_toolkit_single_files_read_the_final_norm(tmp_path, name, shape):
    probe = Probe.load(write_single_file(tmp_path / name, WEIGHT.view(shape), MIDPOINT))
    assert torch.equal(probe.weight, WEIGHT)
    assert probe.bias == pytest.approx(-float(WEIGHT @ MIDPOINT))
    assert (probe.site, probe.normalize, probe.identity) == (Site("final_norm"), "softmax", None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(tmp_path, encoding):
    (tmp_path / "a.probe").write_text('{"direction": [1, 2],\r\n"midpoint": [3, 4]}', encoding)
    assert Probe.load(tmp_path / "a.probe").bias == -11


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pooling": "mean"}, "pooling 'mean' is not supported"),
        ({"polarity": "positives_low"}, "polarity 'positives_low'"),
        ({"location": "attention"}, "location 'attention'"),
        ({"layer_ids": [0, 1]}, "exactly one layer"),
        ({"layer_ids": [7]}, "weights.7"),
        ({"layer_ids": [-1]}, "block from 0 up"),
        ({"format_version": 2}, "format_version is 2"),
        ({"format_version": "1"}, "format_version must be"),
        ({"bias": float("nan")}, "bias must be finite"),
        ({"bias": None}, "bias must be a number"),
        ({"model_type": 3}, "model_type"),
        ({"weight": WEIGHT / 0}, "weight must be finite"),
    ],
)
def test_toolkit_directories_that_cannot_be_honoured(tmp_path, changes, message):
    assert_refused(write_directory(tmp_path / "probe", **changes), message)


@pytest.mark.parametrize("name", ["old.probe", "old.pt"])
@pytest.mark.parametrize(
    ("direction", "message"),
    [(WEIGHT[:3], "has 3 values"), (WEIGHT / 0, "finite numbers"), (WEIGHT.view(2, -1), "one list")],
)
def test_bad_vectors_in_single_files(tmp_path, name, direction, message):
    assert_refused(write_single_file(tmp_path / name, direction, MIDPOINT), message)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.probe", b"[1, 2]", "JSON object"),
        ("a.probe", b'{"direction": [1]}', "lacks the entry 'midpoint'"),
        ("a.probe", b'{"direction": ["1"], "midpoint": [1]}', "direction must be"),
        ("a.probe", b'{"direction": [1], "midpoint": null}', "midpoint must be"),
        ("a.probe", b"\xff\x00\xfe", "not valid JSON"),
        ("a.pt", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.txt", b"hello", "neither"),
    ],
)
def test_foreign_content(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, message)


def test_foreign_and_newer_safetensors(tmp_path):
    path = tmp_path / "file"
    save_file({"weight": WEIGHT}, path)
    assert_refused(path, "steerx did not write")
    storage.save(path, "vector", 1, {"weight": WEIGHT}, {})
    assert_refused(path, "holds a vector")
    storage.save(path, "probe", 2, {"weight": WEIGHT}, {})
    assert_refused(path, "format_version is 2 .* upgrade steerx")
    assert_refused(tmp_path, "directory without a probe.json")


def test_truncated_files(probe, tmp_path):
    probe.save(tmp_path / "own")
    directory = write_directory(tmp_path / "directory")
    singles = [
        tmp_path / "own",
        *(write_single_file(tmp_path / n, WEIGHT, MIDPOINT) for n in ("a.pt", "a.probe")),
    ]
    for file in [*singles, *directory.iterdir()]:
        content = file.read_bytes()
        for size in (0, 5, 20, len(content) // 2, len(content) - 1):
            file.write_bytes(content[:size])
            assert_refused(file if file in singles else directory)
        file.write_bytes(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        Probe.load(tmp_path / "absent.pt")


def test_no_code_in_a_file_is_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"wv": Marker(), "mu_mu": MIDPOINT}, tmp_path / "zip.pt")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(Marker(), protocol=2))
    assert_refused(tmp_path / "zip.pt", "running its code")
    assert_refused(tmp_path / "plain.pt", "running its code")
    assert not (tmp_path / "ran").exists()
