import pytest
import torch
from tokenizers import processors

from steerx.saelogits import (
    Power,
    Statistics,
    compose,
    describe,
    extract,
    latent_statistics,
    output_scores,
    rank,
)
from steerx.saelogits import statistics as statistics_module
from steerx.saelogits.candidates import Candidate, as_ranked
from steerx.saelogits.statistics import Firing
from tests.helpers.models import EOS, WIDTH, tiny_model, tiny_tokenizer
from tests.saelogits.planted import candidate, random_sae

POSITIVES, NEGATIVES = ["a", "so good", "fine"], ["bad", "so very bad"]  # shortest first within a batch


def block_states(model, ids):
    return model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0].detach()


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("positions", ["all", "last"])
@pytest.mark.parametrize("prompts", [None, "Q:", ["Q:", "Q:"]])
def test_extraction_reads_each_text_after_one_bos(llama, adds_bos, positions, prompts):
    tokenizer, plain, classes = tiny_tokenizer(), tiny_tokenizer(), (POSITIVES[:2], NEGATIVES)
    if adds_bos:
        template = processors.TemplateProcessing("<eos> $A", special_tokens=[("<eos>", EOS)])
        tokenizer.backend_tokenizer.post_processor = template
    with llama.model.layers[1].register_forward_pre_hook(lambda *_: pytest.fail("ran past the SAE's layer")):
        options = {"positions": positions, "prompts": prompts, "batch_size": 3}
        batches = list(extract(llama, tokenizer, random_sae(), *classes, **options))
    for found, texts in zip(zip(*batches, strict=True), classes, strict=True):
        rows = [block_states(llama, [EOS, *plain.encode(("Q:" if prompts else "") + text)]) for text in texts]
        expected = [
            row[-len(text) if positions == "all" else -1 :] for row, text in zip(rows, texts, strict=True)
        ]
        torch.testing.assert_close(torch.cat(found), torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_an_sae_trained_without_bos_gets_none(llama):
    tokenizer = tiny_tokenizer()
    ((_, negative),) = extract(llama, tokenizer, random_sae(prepend_bos=False), POSITIVES, NEGATIVES)
    expected = torch.cat([block_states(llama, tokenizer.encode(text))[1:] for text in NEGATIVES])
    torch.testing.assert_close(negative, expected, atol=1e-4, rtol=1e-4)


def test_statistics_equal_the_dense_ones_and_are_encoded_in_chunks(monkeypatch):
    sae, generator = random_sae(), torch.Generator().manual_seed(0)
    batches = [
        tuple(torch.randn(n, WIDTH, generator=generator) for n in sizes) for sizes in [(25, 0), (3, 9)]
    ]
    encode, sizes = sae.encode, []
    monkeypatch.setattr(statistics_module, "_CHUNK_SLOTS", 10 * sae.size)
    monkeypatch.setattr(sae, "encode", lambda rows: sizes.append(len(rows)) or encode(rows))
    found = latent_statistics(sae, iter(batches))
    assert max(sizes) == 10
    for firing, states in zip((found.positive, found.negative), zip(*batches, strict=True), strict=True):
        z = (torch.cat(states) @ sae.W_enc + sae.b_enc).relu().double()
        active_mean = z.where(z > 0, torch.nan).nanmean(dim=0).nan_to_num()
        actual = firing.frequency, firing.mean, firing.active_mean
        expected = (z > 0).double().mean(dim=0), z.mean(dim=0), active_mean
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.ones(2, WIDTH), torch.ones(0, WIDTH)), "no states of the negatives"),
        ((torch.ones(2, 2 * WIDTH), torch.ones(2, WIDTH)), "shape"),
        ((torch.ones(2, WIDTH) / 0, torch.ones(2, WIDTH)), "infinite"),
        (torch.ones(2, WIDTH), "pairs"),
    ],
)
def test_bad_states(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        latent_statistics(random_sae(), [batch])


def firing(counts, active_means, tokens=100):
    counts = torch.tensor(counts)
    return Firing(tokens, counts, counts * torch.tensor(active_means, dtype=torch.float64))


# Latent 3 fires too rarely, 4 is weaker on the positives, 5 is dead, and 6 is stronger but rarer there.
STATISTICS = Statistics(
    firing([50, 4, 20, 2, 90, 0, 5], [2, 6, 3, 9, 1, 0, 2]),
    firing([20, 1, 10, 0, 10, 0, 50], [1, 1, 2, 0, 2, 0, 1]),
)


@pytest.mark.parametrize(
    ("ranking", "expected"),
    [
        ("power", {0: 0.8 * 0.5, 2: 2 / 3 * 0.2, 1: 23 / 24 * 0.04}),
        (Power(0), {1: 23 / 24, 0: 0.8, 2: 2 / 3}),
        ("frequency", {0: 0.3, 2: 0.1, 1: 0.03}),
        ("magnitude", {1: 5, 0: 1, 6: 1, 2: 0.5}),
        ("additive", {1: 2.515, 0: 0.65, 6: 0.5, 2: 0.3}),
        (Power(2000), {0: 0, 2: 0, 1: 0}),  # underflows, and is still in order
        (lambda statistics: torch.arange(7.0), {6: 6, 2: 2, 1: 1}),
    ],
)
def test_rankings(ranking, expected):
    ranked = rank(STATISTICS, ranking)
    assert list(ranked) == list(expected)
    assert ranked == pytest.approx(expected)


def test_an_ensemble_is_the_union_of_each_top():
    assert rank(STATISTICS, ["frequency", "magnitude", "power"], top=1) == pytest.approx({0: 0.3, 1: 5})


def test_candidates_come_purest_first(llama):
    sae, tokenizer = random_sae(7), tiny_tokenizer()
    found = describe(llama, tokenizer, sae, STATISTICS, {0: 0.5, 1: 0.25, 2: 0.125})
    top = llama.lm_head(llama.model.norm(sae.W_dec[:3])).detach()[:, : len(tokenizer)].topk(5)
    assert [row.latent for row in found] == top.values.mean(dim=1).argsort(descending=True).tolist()
    for row in found:
        logits = top.values[row.latent]
        assert row.tokens == tuple(tokenizer.decode([token]) for token in top.indices[row.latent])
        assert (row.purity, row.top_logit) == pytest.approx(
            (logits.mean().item(), logits[0].item()), rel=1e-4
        )
        assert (row.activation, row.score) == ([2, 6, 3][row.latent], 0.5 ** (row.latent + 1))
    with pytest.raises(ValueError, match="statistics are of 7 latents"):
        describe(llama, tokenizer, random_sae(), STATISTICS, {0: 0.5})


def test_output_scores_equal_one_forward_for_each_latent():
    model, tokenizer, sae = tiny_model("llama").requires_grad_(False), tiny_tokenizer(), random_sae()
    found = output_scores(model, tokenizer, sae, [5, 0, 9], amplification=0.5, batch_size=2)
    ids = [EOS, *tokenizer.encode("From my experience,")]
    strongest = (block_states(model, ids)[-1] @ sae.W_enc + sae.b_enc).max()
    for latent in (5, 0, 9):
        shift = torch.zeros(len(ids), WIDTH)
        shift[-1] = 0.5 * strongest * sae.W_dec[latent]
        with model.model.layers[0].register_forward_hook(lambda _, __, out, shift=shift: out + shift):
            probabilities = model(torch.tensor([ids])).logits[0, -1].softmax(dim=0)
        tokens = model.lm_head(model.model.norm(sae.W_dec[latent]))[: len(tokenizer)].topk(20).indices
        order = probabilities.argsort(descending=True).tolist()
        best = min(order.index(token) for token in tokens.tolist())
        assert found[latent] == pytest.approx(
            (1 - best / len(order)) * probabilities[order[best]].item(), rel=1e-4
        )


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ([], "at least one"),
        ([candidate(0), candidate(0)], "twice"),
        ([candidate(48)], "does not exist"),
        ([candidate(0, top_logit=-1.0)], "promotes no token"),
        ([candidate(0), candidate(1)], "cancel"),
        ([0], "Candidate"),
    ],
)
def test_latents_that_make_no_vector(llama, kept, message):
    sae = random_sae()
    sae.W_dec[1] = -sae.W_dec[0]
    with pytest.raises((TypeError, ValueError), match=message):
        compose(llama, sae, kept)


def test_an_ensemble_is_ordered_by_places_not_by_scales():
    def large(_):
        return torch.tensor([900.0, 800.0] + [0.0] * (len(STATISTICS.positive.mean) - 2))

    def small(_):
        return torch.tensor([0.1, 0.2] + [0.0] * (len(STATISTICS.positive.mean) - 2))

    assert list(rank(STATISTICS, [small, large])) == [1, 0]
    first, second = (Candidate(i, ("a",), 1.0, 1.0, 1.0, score, i) for i, score in enumerate((0.2, 900.0)))
    assert as_ranked([second, first]) == [first, second]
