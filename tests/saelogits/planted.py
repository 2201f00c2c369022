"""A model and an SAE whose latents are known: each of 20 letters is one direction, read by one latent."""

import torch

from steerx import SAE
from steerx.hf.structure import Site
from steerx.saelogits import Candidate
from tests.helpers.models import WIDTH, tiny_model, tiny_tokenizer
from tests.probe.helpers import random_texts

LETTERS = "abcdefghijklmnopqrst"
LATENT = {letter: 3 * place + 1 for place, letter in enumerate(LETTERS)}  # the other latents are dead
SITE = Site("block_output", 0)
POSITIVES = random_texts(30, "abc" + LETTERS[3:12], seed=0)  # only the positives have a, b and c
NEGATIVES = random_texts(30, LETTERS[3:], seed=1)


def planted():
    """Blocks that add nothing, so a token's state is its embedding, and the lens gives that token back."""
    model, tokenizer = tiny_model("llama", tie_word_embeddings=True), tiny_tokenizer()
    directions = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))).Q
    W_dec = torch.zeros(64, WIDTH)
    with torch.no_grad():
        for block in model.model.layers:
            block.self_attn.o_proj.weight.zero_()
            block.mlp.down_proj.weight.zero_()
        for place, letter in enumerate(LETTERS):
            model.model.embed_tokens.weight[tokenizer.encode(letter)] = (2 + place / 4) * directions[place]
            W_dec[LATENT[letter]] = directions[place]
    return model, tokenizer, SAE(W_dec.T, W_dec, site=SITE, threshold=torch.ones(64))


def random_sae(size=48, **settings):
    generator = torch.Generator().manual_seed(1)
    W_enc, W_dec = torch.randn(2, size, WIDTH, generator=generator) / WIDTH**0.5
    return SAE(W_enc.T, W_dec, torch.randn(size, generator=generator) / 4, **{"site": SITE, **settings})


def candidate(latent, *tokens, score=1.0, purity=1.0, top_logit=2.0, activation=1.0):
    return Candidate(latent, tokens, purity, top_logit, activation, score)


def keep_all(concept, candidates):
    return candidates


CANDIDATES = [
    candidate(7, " glad", " happy", " joyful", " delighted", " cheerful", score=0.1),
    candidate(12, " dinner", " delicious", " tasty", " feast", " enjoy", score=0.3),
    candidate(30, " the", "ing", " of", ",", " which", score=0.2),
]
