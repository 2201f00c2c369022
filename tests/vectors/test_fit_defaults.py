"""A fit leaves out attention sinks wherever they are, and chooses a strength from the other states."""

import pytest
import torch

import steerx
from steerx.hf.states import read_states
from tests.helpers.models import tiny_model, tiny_tokenizer

GLAD, GLUM = ["a fine day", "so very glad", "lovely"], ["a foul day", "so very sad", "horrid"]
SITE = steerx.Site("block_output", 1)


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("positions", ["all", "last"])
def test_a_late_sink_does_not_turn_a_vector_or_a_probe(batch_size, positions):
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    with torch.no_grad():
        model.get_input_embeddings().weight[tokenizer.encode("#")] *= 1e4
    settings = {"batch_size": batch_size, "positions": positions}

    def fitted(positives):
        vector = steerx.SteeringVector.fit(model, tokenizer, positives, GLUM, 1, **settings)
        probe = steerx.Probe.fit(model, tokenizer, positives, GLUM, **settings)
        return vector.strength * vector.directions[1], probe.weight

    torch.testing.assert_close(fitted([*GLAD, "a##"]), fitted(GLAD), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("positions", ["all", "last"])
@pytest.mark.parametrize("chat, share", [(True, 0.3), (False, 0.7)])
def test_the_strength_is_a_share_of_the_states_spread(positions, chat, share):
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if chat else None
    rows = (torch.tensor([tokenizer.encode(text)]) for text in GLAD + GLUM)
    states = torch.cat([read_states(model, ids, torch.ones_like(ids), SITE)[0, 1:] for ids in rows])
    vector = steerx.SteeringVector.fit(model, tokenizer, GLAD, GLUM, 1, positions=positions)
    assert vector.strength == pytest.approx(
        share * float(states.var(dim=0, correction=0).sum().sqrt()), rel=0.01
    )
