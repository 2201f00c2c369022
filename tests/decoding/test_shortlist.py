"""A shortlist values few tokens, and samples as its rule says."""

import math

import pytest
import torch
import transformers

import steerx
from steerx.processors.gumbel import gumbel_like, leaders
from tests.helpers import oracle
from tests.helpers.decoding import ends_rows_at
from tests.helpers.models import VOCAB, tiny_model, tiny_tokenizer
from tests.helpers.statistics import assert_sampled_from

TEXT = torch.tensor([[70, 71]])
WORTH = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))


def by_token(step):
    return WORTH[step.candidate_ids]


def first_tokens(model, control, **sampling):
    options = {"do_sample": True, "num_return_sequences": 6000, "max_new_tokens": 1, "seed": 0}
    return steerx.generate(model, TEXT, control=control, **options, **sampling)[:, 2:]


def logits(model):
    return oracle.next_scores(model, TEXT[0])


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_the_distribution_is_that_of_the_published_rule(llama, temperature):
    best = logits(llama).topk(6)
    noise = torch.distributions.Gumbel(0, 1).sample((400_000, 6))
    keys = best.values / temperature + noise
    kept = keys.topk(3).indices
    shifted = (keys + 1.5 * WORTH[best.indices] / temperature).gather(1, kept)
    shares = kept.gather(1, shifted.argmax(dim=1, keepdim=True))[:, 0].bincount() / len(noise)
    expected = dict(zip(zip(best.indices.tolist()), shares.tolist(), strict=True))
    guidance = steerx.ValueGuidance(by_token, 1.5, top_k=6, shortlist=3)
    assert_sampled_from(first_tokens(llama, guidance, temperature=temperature), expected)


@pytest.mark.parametrize("sampling", [{"top_k": 12}, {"top_k": 0, "top_p": 0.3}, {"top_k": 30, "top_p": 0.5}])
def test_equal_values_leave_the_warped_distribution_as_it_is(llama, sampling):
    scores = logits(llama)[None]
    if sampling["top_k"]:
        scores = transformers.TopKLogitsWarper(sampling["top_k"])(TEXT, scores)
    shares = transformers.TopPLogitsWarper(sampling.get("top_p", 1.0))(TEXT, scores)[0].softmax(dim=0)
    expected = {(token,): share for token, share in enumerate(shares.tolist()) if share}
    flat = steerx.ValueGuidance(
        lambda step: by_token(step) * 0 + 5,
        top_k=6,
        normalize="center",
        mask_non_candidates=False,
        shortlist=2,
    )
    assert_sampled_from(first_tokens(llama, flat, **sampling), expected)


def test_top_p_cuts_after_the_shift(llama):
    best = logits(llama).topk(3).indices
    favourite = steerx.ValueGuidance(lambda step: (step.candidate_ids == best[2]).float(), 30, 3, shortlist=2)
    tokens = first_tokens(llama, favourite, top_p=0.01)[:, 0]
    assert {*tokens.tolist()} == {
        best[0].item(),
        best[2].item(),
    }  # the likeliest, when the third is not listed


@pytest.mark.parametrize("name", ["gpt2", "jamba"])
def test_greedy_sasa_takes_the_best_of_the_likeliest(name):
    model, probe = tiny_model(name), oracle.random_probe(normalize="center")
    inputs = {**oracle.prompts(5, 2, 4), "max_new_tokens": 8, "logits_processor": [ends_rows_at(8, 99, 11)]}
    few = steerx.SASA(model, probe, 1.0, top_k=3, mask_non_candidates=True)
    ours = steerx.generate(model, **inputs, control=steerx.SASA(model, probe, 1.0, shortlist=3))
    assert ours.equal(steerx.generate(model, **inputs, control=few))
    assert not ours.equal(steerx.generate(model, **inputs))


def test_a_stack_takes_one_small_forward_a_token(llama):
    stack = [
        steerx.SASA(llama, oracle.random_probe(seed, normalize="center"), shortlist=4) for seed in (0, 1)
    ]
    options = {"do_sample": True, "min_new_tokens": 6, "max_new_tokens": 6, "seed": 0}
    with oracle.Forwards(llama) as forwards:
        steerx.generate(llama, **oracle.prompts(*[5] * 8), control=stack, **options)
    assert forwards == [(8, 5), *[(8 * 4, 1)] * 6]


def test_a_stack_adds_its_shifts(llama):
    options = {**oracle.prompts(5, 2), "do_sample": True, "max_new_tokens": 10, "seed": 1}
    parts = [steerx.ValueGuidance(by_token, beta, shortlist=4) for beta in (3.0, -1.0, 2.0)]
    assert steerx.generate(llama, **options, control=parts[:2]).equal(
        steerx.generate(llama, **options, control=parts[2])
    )


def test_args_scores_only_the_shortlist_under_top_p(llama):
    counts = []

    def reward(texts):
        counts.append(len(texts))
        return [len(text) for text in texts]

    args = steerx.ARGS(llama, tiny_tokenizer(), reward, shortlist=3)
    steerx.generate(llama, **oracle.prompts(5, 2), control=args, do_sample=True, top_p=0.9, max_new_tokens=5)
    assert 0 < max(counts) <= 2 * 3


def test_whole_scores_are_exact_and_the_setting_is_saved(llama, tmp_path):
    probe, inputs = oracle.random_probe(), oracle.prompts(5, 2)
    steerx.SASA(llama, probe, shortlist=2).save(tmp_path)
    control = steerx.load(tmp_path, llama)
    assert control.shortlist == 2 and "shortlist=2" in repr(control)
    options = {"max_new_tokens": 3, "output_scores": True, "return_dict_in_generate": True}
    output = steerx.generate(llama, **inputs, control=control, **options)
    oracle.check_generation(llama, inputs, output, oracle.sasa(llama, probe))


@pytest.mark.parametrize(("size", "error"), [(1, ValueError), (2.5, TypeError), (True, TypeError)])
def test_a_shortlist_needs_a_choice(size, error):
    with pytest.raises(error, match="shortlist"):
        steerx.ValueGuidance(by_token, shortlist=size)


def test_leaders_weighted_by_their_chances_estimate_a_sum():
    scores = torch.tensor([2.0, 1.0, 0.0, -1.0, -1.5, -math.inf]).expand(200_000, -1)
    slots, log_chances = leaders(scores, gumbel_like(scores, torch.Generator().manual_seed(0)), 3)
    estimates = (scores.gather(1, slots) - log_chances).exp().sum(dim=1)
    assert estimates.mean().item() == pytest.approx(scores[0].exp().sum().item(), rel=0.005)
