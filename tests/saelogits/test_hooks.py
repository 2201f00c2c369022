import pytest
import torch

import steerx
from tests.saelogits.planted import LATENT, planted, random_sae

IDS = torch.tensor([[5, 9, 70, 3, 41], [8, 8, 2, 100, 7]])


def states(model, ids=IDS):
    with torch.no_grad():
        return model(ids, output_hidden_states=True).hidden_states[1]


def test_adding_a_latent_by_row_and_position(llama):
    sae, expected = random_sae(), states(llama)
    expected[:, 2:] += torch.tensor([2.0, -1.0])[:, None, None] * sae.W_dec[4]
    with steerx.add_latent(llama, sae, 4, [2.0, -1.0], positions="response", prompt_length=3):
        torch.testing.assert_close(states(llama), expected)


@pytest.mark.parametrize("settings", [{}, {"k": 24}, {"normalize": "layer_norm"}])
def test_clamping_equals_decoding_the_edited_latents_plus_the_error(llama, settings):
    sae, plain = random_sae(**settings), states(llama)
    latents = sae.encode(plain)
    z = latents.to_dense()
    latent = int(((z > 0).float().mean(dim=(0, 1)) - 0.5).abs().argmin())  # active on some tokens only
    edited = z.index_fill(2, torch.tensor([latent]), 3.0)
    scale = 1 if latents.scale is None else latents.scale
    with steerx.clamp_latent(llama, sae, latent, 3.0):
        torch.testing.assert_close(states(llama), plain + (edited - z) @ sae.W_dec * scale)
    assert torch.equal(states(llama), plain)


def test_a_clamped_latent_reads_back_as_its_value():
    model, tokenizer, sae = planted()
    ids = torch.tensor([tokenizer.encode("abca")] * 2)
    with steerx.clamp_latent(model, sae, LATENT["a"], [0.0, 5.0]):
        z = sae.encode(states(model, ids)).to_dense()
    torch.testing.assert_close(z[..., LATENT["a"]], torch.tensor([[0.0] * 4, [5.0] * 4]))
    torch.testing.assert_close(z[:, 1, LATENT["b"]], torch.tensor([2.25, 2.25]))


@pytest.mark.parametrize("hook", [steerx.add_latent, steerx.clamp_latent])
def test_generation_with_a_cache_equals_that_without(llama, run, hook):
    plain = run(llama, [], inputs=IDS).sequences
    with hook(llama, random_sae(k=24), 4, [6.0, -6.0], positions="response"):
        steered = run(llama, [], inputs=IDS).sequences
        assert torch.equal(steered, llama.generate(IDS, max_new_tokens=6, use_cache=False))
    assert not torch.equal(steered, plain)


@pytest.mark.parametrize("hook", [steerx.add_latent, steerx.clamp_latent])
@pytest.mark.parametrize("latent", [-1, 48, 1.0, True, [1]])
def test_a_latent_that_does_not_exist(llama, hook, latent):
    with pytest.raises((TypeError, ValueError), match="latent"):
        hook(llama, random_sae(), latent, 1.0)
