"""`Control.only`, against forwards that add the vector by hand."""

import pytest
import torch

import steerx
from steerx.text import Chat
from tests.helpers.models import WIDTH, tiny_model, tiny_tokenizer
from tests.helpers.templates import chat, dictating, templated

TOKENIZER = templated("opens")
PROMPT = torch.tensor([Chat(TOKENIZER).encode(chat("U1"))])
REPLY = TOKENIZER.encode("Hm</think>Yes")
INSIDE = {"reasoning": [0, 1, 2], "answer": [3, 4, 5]}  # the closing marker is chosen while reasoning
DIRECTION = torch.linspace(-1, 1, WIDTH)


def logits_along_the_reply(model, control):
    inputs = {"input_ids": PROMPT, "attention_mask": torch.ones_like(PROMPT), "max_new_tokens": len(REPLY)}
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    found = steerx.generate(model, **inputs, **outputs, control=control, logits_processor=[dictating(REPLY)])
    return torch.cat(found.logits)


@pytest.mark.parametrize("part", INSIDE)
def test_a_vector_is_added_in_one_part(part, tmp_path):
    model, edge = tiny_model("llama"), PROMPT.shape[1] - 1
    steerx.SteeringVector({0: DIRECTION}, strength=2).only(part, TOKENIZER).save(tmp_path / "control")
    found = logits_along_the_reply(model, steerx.load(tmp_path / "control", model, TOKENIZER))
    shift = torch.zeros(edge + len(REPLY), WIDTH)
    shift[[edge + at for at in INSIDE[part]]] = 2 * DIRECTION
    with model.model.layers[0].register_forward_hook(lambda *call: call[2] + shift), torch.no_grad():
        expected = model(torch.cat([PROMPT, torch.tensor([REPLY[:-1]])], dim=1)).logits[0, edge:]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("part", INSIDE)
def test_a_processor_acts_in_one_part(part):
    model = tiny_model("llama")
    probe = steerx.Probe(DIRECTION, 0.0, steerx.Site("block_output", 1))
    sasa, reply = steerx.SASA(model, probe, top_k=200), torch.tensor([REPLY])
    plain, whole, found = (
        steerx.logprobs(model, PROMPT, reply, control=control, attention_mask=torch.ones_like(PROMPT))[0]
        for control in (None, sasa, sasa.only(part, TOKENIZER))
    )
    assert (plain != whole).all()
    plain[INSIDE[part]] = whole[INSIDE[part]]
    torch.testing.assert_close(found, plain)


def test_rows_of_a_batch_are_in_their_own_parts():
    model, vector = tiny_model("llama"), steerx.SteeringVector({0: DIRECTION}, strength=20)
    prompts = [chat("U1"), chat("U1", "Astarted")]
    plain, found = (
        [
            each.ids
            for each in steerx.complete(model, TOKENIZER, prompts, c, do_sample=False, max_new_tokens=4)
        ]
        for c in (None, vector.only("answer", TOKENIZER))
    )
    assert found[0] == plain[0] and found[1] != plain[1]


def test_a_part_that_never_comes_is_refused():
    with pytest.raises(ValueError, match="marks no reasoning"):
        steerx.SteeringVector({0: DIRECTION}).only("reasoning", tiny_tokenizer())
