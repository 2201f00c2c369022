import pytest
from transformers import AutoModelForCausalLM

from tests.helpers.models import tiny_model
from tests.helpers.uses import USES, assert_close

pytest.importorskip("accelerate")

# With no accelerator, the CPU computes and only "disk" offloads.
DEVICE_MAPS = {
    "llama": {
        "model.embed_tokens": "disk",
        "model.layers.0": "cpu",
        "model.layers.1": "disk",
        "model.norm": "disk",
        "model.rotary_emb": "cpu",
        "lm_head": "cpu",
    },
    "gpt2": {  # its unembedding is tied to its embeddings
        **dict.fromkeys(["transformer.wte", "lm_head", "transformer.h.0"], "disk"),
        **{f"transformer.{part}": "cpu" for part in ("wpe", "drop", "h.1", "ln_f")},
    },
}


@pytest.fixture(scope="module", params=[*DEVICE_MAPS, "cpu_offload"])
def models(request, tmp_path_factory):
    if request.param == "cpu_offload":
        from accelerate import cpu_offload

        return tiny_model("mixtral"), cpu_offload(tiny_model("mixtral"), "cpu")
    whole, folder = tiny_model(request.param), tmp_path_factory.mktemp("model")
    whole.save_pretrained(folder)
    split = AutoModelForCausalLM.from_pretrained(
        folder, device_map=DEVICE_MAPS[request.param], offload_folder=folder / "offload"
    )
    assert {weight.device.type for weight in split.parameters()} == {"cpu", "meta"}
    return whole, split


@pytest.mark.parametrize("use", USES)
def test_an_offloaded_model_gives_the_whole_one_s_results(models, use):
    whole, split = models
    assert_close(USES[use](split), USES[use](whole))
