"""FUDGE, ARGS and RAD on T5."""

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

import steerx
from tests.helpers.models import EOS, VOCAB, tiny_tokenizer
from tests.helpers.scorers import causal

TOKENIZER = tiny_tokenizer()


def t5(seed=0):
    sizes = {"vocab_size": VOCAB, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = T5Config(**sizes, decoder_start_token_id=EOS, eos_token_id=EOS, pad_token_id=EOS)
        return T5ForConditionalGeneration(config).eval()


def share_of_e(texts):
    return [(text.count("e") + 0.01) / 4 for text in texts]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("method", [steerx.FUDGE, steerx.ARGS, steerx.RAD])
def test_the_output_is_steered_also_after_loading(method, beams, tmp_path):
    model, path = t5(), tmp_path / "control.safetensors"
    control = method(model, TOKENIZER, share_of_e, beta=1000.0, top_k=VOCAB, returns="probability")
    control.save(path)
    inputs = TOKENIZER(["Translate these", "Go"], padding=True, return_tensors="pt")
    settings = {**inputs, "max_new_tokens": 3, "num_beams": beams}
    loaded = steerx.load(path, model, TOKENIZER, scorer=share_of_e)
    for output in (
        model.generate(**settings, logits_processor=[control]),
        steerx.generate(model, **settings, control=loaded),
    ):
        assert TOKENIZER.batch_decode(output, skip_special_tokens=True) == ["eee", "eee"]
    with pytest.raises(ValueError, match="weights differ"):
        steerx.load(path, t5(seed=1), TOKENIZER, scorer=share_of_e)


def test_a_scorer_that_needs_the_prompt_is_refused():
    with pytest.raises(ValueError, match="include_prompt=False"):
        steerx.ARGS(t5(), TOKENIZER, causal(chat=True), 0)
