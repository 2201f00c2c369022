"""Exports are read back by transformers or PEFT alone, and compared with hooks written here."""

import errno
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import steerx
from steerx.exporting import checking
from steerx.hf.structure import text_stack
from tests.helpers.models import DEPTH, WIDTH, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*lora_bias")

TOKENIZER = tiny_tokenizer()
IDS = torch.tensor([TOKENIZER.encode("Another text than the one that export tries, and longer.")])
HYBRID = {
    "layer_types": ["attention"] * DEPTH,
    "num_local_experts": 0,
    "shared_intermediate_size": 48,
    "mamba_n_heads": 8,
    "residual_multiplier": 0.263,
    "tie_word_embeddings": True,
}


def vector(blocks=range(DEPTH), **options):
    generator = torch.Generator().manual_seed(1)
    return steerx.SteeringVector({b: torch.randn(WIDTH, generator=generator) for b in blocks}, **options)


REMOVED = steerx.SteeringVector(dict.fromkeys(range(DEPTH), vector().directions[0]), mode="project_out")


def saved(name, folder, dtype=torch.float32, **settings):
    model = tiny_model(name, **(HYBRID if name == "granitemoehybrid" else settings))
    for key, weight in model.named_parameters():
        if key.endswith("bias"):
            weight.data = torch.linspace(-0.2, 0.2, weight.numel()).view_as(weight)
    model.to(dtype).save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def logits(model, added=None):
    def hook(shift):
        return lambda _, __, out: out + shift if torch.is_tensor(out) else (out[0] + shift, *out[1:])

    blocks, directions = text_stack(model).blocks, added.directions if added else {}
    hooks = [blocks[b].register_forward_hook(hook(added.strength * d)) for b, d in directions.items()]
    found = model(IDS).logits
    for each in hooks:
        each.remove()
    return found


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *((name, "checkpoint") for name in ("gpt2", "llama", "granite", "gpt_neox", "bloom", "mamba")),
        *((name, "adapter") for name in ("qwen2", "qwen3", "mistral", "phi3", "granitemoehybrid")),
    ],
)
def test_a_vector_at_every_block(name, format, tmp_path):
    model, added = saved(name, tmp_path / "base").train(), vector(strength=-0.7)
    before, config = {k: v.clone() for k, v in model.state_dict().items()}, model.config.to_dict()
    random = torch.get_rng_state()
    result = steerx.export(model, TOKENIZER, added, tmp_path / "deep/out")
    assert result.format == format and result.error < 1e-4 and result.departure is None
    assert model.training and model.config.to_dict() == config and torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert names(tmp_path) == ["base", "deep"]
    assert_close(logits(AutoModelForCausalLM.from_pretrained(result.path)), logits(model.eval(), added))
    assert AutoTokenizer.from_pretrained(result.path).chat_template == TOKENIZER.chat_template


@pytest.mark.parametrize("name", ["gpt2", "granitemoehybrid"])
def test_peft_loads_an_adapter_of_several_vectors(name, tmp_path):
    from peft import PeftModel

    model, parts = saved(name, tmp_path / "base"), [vector([0], strength=2), vector([1])]
    steerx.export(model, TOKENIZER, parts, tmp_path / "out", format="adapter")
    expected = logits(model, parts[0] + parts[1])
    assert_close(logits(PeftModel.from_pretrained(model, tmp_path / "out")), expected)


def test_widened_weights_are_stored_narrow_and_settings_are_kept(tmp_path):
    model = saved("llama", tmp_path / "base", torch.bfloat16, tie_word_embeddings=True).float()
    model.generation_config.update(eos_token_id=[3, 4], repetition_penalty=1.25)
    steerx.export(model, TOKENIZER, vector([1]), tmp_path / "out")
    stored = load_file(tmp_path / "out/model.safetensors")
    assert [k for k, v in stored.items() if v.dtype != torch.bfloat16] == [
        "model.layers.1.mlp.down_proj.bias"
    ]
    assert "lm_head.weight" not in stored
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert_close(logits(loaded), logits(model, vector([1])))
    assert loaded.generation_config.eos_token_id == [3, 4] and not loaded.config.attention_bias


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "format"), [("granite", "checkpoint"), ("qwen3", "adapter")])
def test_half_precision_finds_the_same_place(name, format, dtype, tmp_path):
    """Qwen3 can have a bias after its attention, which is nearly right."""
    model = saved(name, tmp_path / "base", dtype)
    assert steerx.export(model, TOKENIZER, vector(), tmp_path / "out").format == format
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    torch.testing.assert_close(logits(loaded), logits(model.float(), vector()), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gemma2", "post_feedforward_layernorm, which has no bias"),
        ("mixtral", "does not end in one layer"),
        ("peft", "merge_and_unload"),
        ("qwen2", "in no folder"),
    ],
)
def test_a_refusal_gives_the_reason_and_what_works(name, reason, tmp_path):
    model = tiny_model(name)
    with pytest.raises(ValueError, match=f"{reason}.*Format gguf can hold it exactly"):
        steerx.export(model, TOKENIZER, vector([1]), tmp_path / "a/out")
    assert not names(tmp_path)
    steerx.export(model, TOKENIZER, vector([1], strength=2), tmp_path / "v.gguf")
    assert_close(steerx.SteeringVector.load(tmp_path / "v.gguf").directions[1], 2 * vector([1]).directions[1])


def test_an_adapter_for_weights_that_changed_fails_the_check(tmp_path):
    model = saved("qwen2", tmp_path / "base")
    model.model.layers[0].mlp.up_proj.weight.data *= 1.05
    with pytest.raises(ValueError, match=r"logits are off.*has been changed"):
        steerx.export(model, TOKENIZER, vector(), tmp_path / "out")
    assert names(tmp_path) == ["base"]


@pytest.mark.parametrize(
    ("control", "message"),
    [
        (vector(positions="response"), "every position"),
        (vector(mode="cap", threshold=1.0), "linearly"),
        (vector(strength=0), "changes nothing"),
        (vector().only("answer", TOKENIZER), "only vectors"),
        (vector(mode="project_out"), "one direction"),
        (vector([1], mode="project_out"), "at every block"),
        ([], "no control"),
    ],
)
def test_controls_that_weights_cannot_hold(control, message, llama, tmp_path):
    with pytest.raises(ValueError, match=message):
        steerx.export(llama, TOKENIZER, control, tmp_path / "out", approximate=True)
    assert not names(tmp_path)


def test_block_0_in_gguf_is_an_approximation(llama, tmp_path):
    with pytest.raises(ValueError, match=r"block 0.*off by \d+%.*checkpoint can hold it exactly"):
        steerx.export(llama, TOKENIZER, vector(), tmp_path / "v.gguf")
    result = steerx.export(llama, TOKENIZER, vector(), tmp_path / "v.gguf", approximate=True)
    assert "approximation" in str(result) and result.error > 0.01
    assert_close(steerx.SteeringVector.load(result.path).directions, {1: sum(vector().directions.values())})


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "granitemoehybrid", "gpt_neox"])
def test_a_projection_leaves_nothing_along_its_direction(name, tmp_path):
    model, removed = saved(name, tmp_path / "base"), REMOVED
    with pytest.raises(ValueError, match="cannot be exact"):
        steerx.export(model, TOKENIZER, removed, tmp_path / "out")
    steerx.export(model, TOKENIZER, removed, tmp_path / "out", approximate=True)
    loaded, states = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), []
    for block in text_stack(loaded).blocks:
        block.register_forward_hook(lambda _, args, out: states.extend([args[0], out[0]]))
    logits(loaded)
    assert max((state @ removed.directions[1]).abs().max() for state in states) < 1e-3
    assert torch.equal(loaded.get_output_embeddings().weight, model.get_output_embeddings().weight)


@pytest.mark.parametrize(("name", "reason"), [("gemma2", "no linear layer"), ("bloom", "logits are off")])
def test_a_projection_that_a_norm_would_undo(name, reason, tmp_path):
    model = saved(name, tmp_path / "base")
    with pytest.raises(ValueError, match=reason):
        steerx.export(model, TOKENIZER, REMOVED, tmp_path / "out", approximate=True)


def test_only_an_earlier_export_is_replaced(tmp_path, monkeypatch):
    model, out = saved("llama", tmp_path / "base"), tmp_path / "out"
    (tmp_path / "model.gguf").write_bytes(b"GGUF, a whole model")
    for other in "base", "model.gguf", ".":
        with pytest.raises(FileExistsError):
            steerx.export(model, TOKENIZER, vector([1]), tmp_path / other, force=True)
    steerx.export(model, TOKENIZER, vector(), out)
    with pytest.raises(FileExistsError, match="force=True"):
        steerx.export(model, TOKENIZER, vector(), out)
    steerx.export(model, TOKENIZER, vector(), out, format="adapter", force=True)
    assert "config.json" not in names(out)

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(checking, "check_equal", interrupt)
    with pytest.raises(KeyboardInterrupt):
        steerx.export(model, TOKENIZER, vector(), out, force=True)
    assert json.loads((out / "steerx-export.json").read_text())["format"] == "adapter"
    assert names(tmp_path) == ["base", "model.gguf", "out"]
    (out / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="more than an earlier export"):
        steerx.export(model, TOKENIZER, vector(), out, force=True)


def test_a_folder_that_exists_is_filled_and_survives_a_failed_move(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steerx.export(llama, TOKENIZER, vector(), ".")
    before, rename = {path.name: path.read_bytes() for path in Path().iterdir()}, Path.rename
    assert "config.json" in before

    def failing(source, destination):
        if source.parts[-2:] == ("new", "config.json"):
            raise OSError(errno.EIO, "Input/output error")
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="Input/output"):
        steerx.export(llama, TOKENIZER, vector(strength=2), ".", force=True)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == before
