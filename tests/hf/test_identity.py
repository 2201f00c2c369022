import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from steerx.hf.identity import check_model, identify
from steerx.hf.structure import Site
from tests.helpers.models import DEPTH, WIDTH, tiny_model


def accepts(made_for, model, **options):
    try:
        check_model(model, identify(made_for), what="probe", width=WIDTH, sites=[], **options)
    except ValueError as error:
        assert "allow_transfer=True" in str(error)
        return False
    return True


def quantised(model):
    """Stores the blocks' matrices as quantisation libraries do: under the same names, as integers."""
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter((module.weight * 100).to(torch.int8), requires_grad=False)
    return model


def resized(model, tokens):
    model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


def with_lora(model):
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "v_proj", "embed_tokens"]
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))


def offloaded(model):
    return pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


DISGUISES = {
    "bfloat16": lambda model: model.bfloat16(),
    "float16": lambda model: model.half(),
    "grown": lambda model: resized(model, 300),
    "shrunk": lambda model: resized(model, 200),
    "quantised": quantised,
    "lora": with_lora,
    "offloaded": offloaded,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "headless": lambda model: model.model,
}


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "mamba", "gemma3_multimodal"])
def test_another_seed_is_another_model(name):
    model = tiny_model(name)
    assert accepts(model, tiny_model(name))
    assert not accepts(model, tiny_model(name, seed=1))
    assert accepts(model, tiny_model(name, seed=1), allow_transfer=True)


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_a_model_stays_itself_and_no_other(disguise):
    disguised = disguise(tiny_model("llama"))
    for plain, same in [
        (tiny_model("llama"), True),
        (tiny_model("llama").bfloat16(), True),
        (tiny_model("llama", 1), False),
    ]:
        assert accepts(plain, disguised) == accepts(disguised, plain) == same


def test_another_folder_is_the_same_model(tmp_path):
    model = tiny_model("gpt2")
    model.save_pretrained(tmp_path)
    assert accepts(model, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16))


def test_a_light_fine_tune_with_frozen_embeddings_is_another_model():
    base = tiny_model("llama")
    tuned = copy.deepcopy(base)
    weight = tuned.model.layers[-1].self_attn.v_proj.weight.data
    weight += 0.01 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    assert not accepts(base, tuned)
    assert not accepts(with_lora(base), offloaded(tuned))


def test_without_weights_type_and_depth_still_count():
    empty = tiny_model("llama").to("meta")
    assert accepts(tiny_model("llama"), empty)
    assert not accepts(tiny_model("qwen2"), empty)
    assert not accepts(tiny_model("llama", num_hidden_layers=3), empty)


def test_the_error_names_both_models():
    base, chat = tiny_model("llama"), tiny_model("llama", seed=1)
    base.name_or_path, chat.name_or_path = "org/base", "org/chat"
    with pytest.raises(ValueError, match=r"vector was made for org/base.*org/chat.*allow_transfer=True"):
        check_model(chat, identify(base), what="vector", width=WIDTH, sites=[])


@pytest.mark.parametrize(
    ("width", "block", "message"), [(WIDTH + 1, 0, "width 33"), (WIDTH, DEPTH, "no block 2")]
)
def test_a_shape_that_cannot_fit_is_never_transferred(width, block, message):
    sites = [Site("final_norm"), Site("block_output", block)]
    with pytest.raises(ValueError, match=message):
        check_model(tiny_model("gpt2"), None, what="probe", width=width, sites=sites, allow_transfer=True)
