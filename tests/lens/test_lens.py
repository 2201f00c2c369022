import gc
import weakref

import pytest
import torch
from torch.nn.functional import layer_norm, rms_norm
from torch.testing import assert_close

from steerx import SteeringVector, logit_lens
from tests.helpers import oracle
from tests.helpers.models import EOS, WIDTH, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROWS = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0))
# The final norm's path, its kind, and what it adds to its weight. Phi's unembedding has a bias too.
NORMS = {
    "gpt2": ("transformer.ln_f", layer_norm, 0),
    "llama": ("model.norm", rms_norm, 0),
    "gemma2": ("model.norm", rms_norm, 1),
    "phi": ("model.final_layernorm", layer_norm, 0),
    "bloom": ("transformer.ln_f", layer_norm, 0),
    "mamba": ("backbone.norm_f", rms_norm, 0),
    "gemma3_multimodal": ("model.language_model.norm", rms_norm, 1),
    "peft": ("base_model.model.model.norm", rms_norm, 0),
}


@pytest.mark.parametrize("name", NORMS)
@torch.no_grad()
def test_the_models_own_norm_and_unembedding_without_biases(name):
    model, (path, normalize, offset) = tiny_model(name), NORMS[name]
    norm, head = model.get_submodule(path), model.get_output_embeddings()
    for weight in (*norm.parameters(), *head.parameters()):
        weight.normal_()
    logits = (normalize(ROWS, [WIDTH]) * (offset + norm.weight)) @ head.weight.T
    expected = logits[:, : EOS + 1].topk(40)  # the tokenizer's ids
    for chunk_size in (None, 2):
        top = logit_lens(model, TOKENIZER, ROWS, 40, chunk_size=chunk_size)
        assert_close((top.ids, top.logits), (expected.indices, expected.values), atol=1e-3, rtol=1e-4)
    assert top.tokens == [tuple(TOKENIZER.decode([i]) for i in ids) for ids in expected.indices.tolist()]
    assert oracle.untouched(model)


def test_a_projection_between_the_norm_and_the_unembedding():
    model = tiny_model("opt", word_embed_proj_dim=16, ffn_dim=48)
    decoder = model.model.decoder
    logits = model.lm_head(decoder.project_out(layer_norm(ROWS, [WIDTH])))[:, : EOS + 1]
    assert_close(logit_lens(model, TOKENIZER, ROWS).logits, logits.topk(5).values)


def test_a_vector_shows_the_token_that_it_promotes_also_while_it_is_applied(llama):
    weights = llama.lm_head.weight
    vector = SteeringVector({b: weights[TOKENIZER.encode(t)[0]] for b, t in enumerate("xy")})
    with vector.apply(llama.bfloat16(), [1, 2, 3]):
        top = vector.top_tokens(llama, TOKENIZER, 3)
    assert [(block, len(tokens), tokens[0][0]) for block, tokens in top.items()] == [(0, 3, "x"), (1, 3, "y")]


def test_no_rows_and_more_tokens_than_there_are(llama):
    assert logit_lens(llama, TOKENIZER, ROWS[:0]).ids.shape == (0, 5)
    assert logit_lens(llama, TOKENIZER, ROWS, 1000).ids.shape == (5, EOS + 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": ROWS[0]}, "rows must have shape"),
        ({"rows": ROWS.long()}, "rows must have dtype"),
        ({"rows": ROWS * torch.nan}, "rows must be finite"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"chunk_size": 0}, "chunk_size must be at least 1"),
        ({"tokenizer": None}, "tokenizer must be"),
        ({"model": tiny_model("llama").model}, "no unembedding"),
    ],
)
def test_bad_arguments(llama, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        logit_lens(**{"model": llama, "tokenizer": TOKENIZER, "rows": ROWS, **arguments})


def test_a_negative_strength_promotes_the_opposite_tokens(llama):
    vector = SteeringVector({0: -llama.lm_head.weight[TOKENIZER.encode("x")[0]]}, strength=-40)
    assert vector.top_tokens(llama, TOKENIZER, 1)[0][0][0] == "x"


def test_a_replaced_norm_and_another_dtype_are_noticed_and_the_model_is_not_kept():
    model, tokenizer, rows = tiny_model("llama"), tiny_tokenizer(), torch.randn(3, WIDTH)
    logit_lens(model, tokenizer, rows)
    model.model.norm = torch.nn.Tanh()
    for dtype in (torch.float32, torch.float64):
        expected = model.to(dtype).lm_head(rows.to(dtype).tanh())[:, : len(tokenizer)].topk(5).values
        torch.testing.assert_close(logit_lens(model, tokenizer, rows).logits, expected.float())
    reference = weakref.ref(model)
    del model, expected
    gc.collect()
    assert reference() is None
