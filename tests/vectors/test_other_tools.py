"""Vectors that other tools wrote."""

import pytest
import torch

import steerx
from tests.helpers.models import WIDTH, tiny_model

gguf = pytest.importorskip("gguf")
DIRECTIONS = torch.arange(2.0 * WIDTH).view(2, WIDTH)


def written(path, metadata, blocks=(1,)):
    writer = gguf.GGUFWriter(path, "controlvector")
    for key, value in metadata.items():
        writer.add_string(f"controlvector.{key}", value)
    for block in blocks:
        writer.add_tensor(f"direction.{block}", DIRECTIONS[block].numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_easysteer_counts_blocks_from_0(tmp_path):
    metadata = {
        "model_hint": "qwen2.5",
        "method": "diffmean",
        "component": "hidden_states",
        "token_pos": "last",
    }
    vector = steerx.load(written(tmp_path / "v.gguf", metadata, (0, 1)), tiny_model("qwen2"))
    assert list(vector.directions) == [0, 1] and torch.stack([*vector.directions.values()]).equal(DIRECTIONS)


@pytest.mark.parametrize(
    ("hint", "architecture"),
    [
        ("gptneox", "gpt_neox"),
        ("gemma3", "gemma3"),
        ("llama3", "llama"),
        ("Qwen/Qwen2.5-1.5B-Instruct", "qwen2"),
    ],
)
def test_a_hint_in_another_tools_spelling(tmp_path, hint, architecture):
    path = written(tmp_path / "v.gguf", {"model_hint": hint})
    assert steerx.load(path, tiny_model(architecture)).directions[1].equal(DIRECTIONS[1])
    with pytest.raises(ValueError, match="types differ"):
        steerx.load(path, tiny_model("gpt2"))


@pytest.mark.parametrize(
    "metadata",
    [
        {"component": "attention_heads"},
        {"mode": "project"},
        {"hook_point": "ffn_out"},
        {"method": "iti"},
        {"metadata": '{"component": "attention_heads"}'},
    ],
)
def test_metadata_that_changes_the_meaning_is_refused(tmp_path, metadata):
    with pytest.raises(ValueError, match=f"controlvector.{next(iter(metadata))}.* would add"):
        steerx.SteeringVector.load(written(tmp_path / "v.gguf", metadata))


@pytest.mark.parametrize("load", [steerx.SteeringVector.load, steerx.Probe.load, steerx.controls.describe])
def test_what_to_do_with_a_bare_tensor_or_a_pointer(tmp_path, load):
    torch.save(DIRECTIONS[0], tmp_path / "v.pt")
    with pytest.raises(ValueError, match=r"steerx\.SteeringVector\(\{block: torch\.load"):
        load(tmp_path / "v.pt")
    (tmp_path / "v.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        load(tmp_path / "v.gguf")
