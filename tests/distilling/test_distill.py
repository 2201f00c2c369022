import pytest
import torch
import transformers

import steerx
from tests.helpers import oracle
from tests.helpers.heads import random_head
from tests.helpers.models import VOCAB, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
SMALL = {"states": 1500, "rank": 8, "max_new_tokens": 12, "batch_size": 64, "chat": False}
PROMPTS = [f"{word} {number}" for word in ("one", "Two", "3!", "four") for number in range(8)]
WORTH = torch.randn(2, VOCAB, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def by_token(which=0, **settings):
    return steerx.ValueGuidance(lambda step: WORTH[which, step.candidate_ids], **settings)


def left_over(model, head, *teacher):
    """KL(teacher || head) over KL(teacher || plain), on other texts than the head has seen."""
    ids = oracle.prompts(*[9] * 200, seed=5)["input_ids"]
    with torch.no_grad():
        plain = taught = model(ids).logits[:, -1]
    for part in teacher:
        taught = part(ids, taught.clone())
    kls = [
        torch.distributions.kl_divergence(
            *(torch.distributions.Categorical(logits=each) for each in (taught, other))
        ).mean()
        for other in (head(ids, plain), plain.where(taught.isfinite(), -torch.inf))
    ]
    return (kls[0] / kls[1]).item()


def test_a_head_recovers_a_teacher_of_its_own_form(model):
    teacher = steerx.ValueHead(model, random_head(), 0.5)
    head = steerx.distill(model, TOKENIZER, teacher, PROMPTS, **SMALL)
    assert head.strength == 0.5 and head.report.kept > 0.95 and head.report.states == 1500
    assert left_over(model, head, teacher) < 0.05


def test_a_stack_takes_the_narrowest_ban(model):
    stack = [by_token(0, beta=-0.7, top_k=10), by_token(1, beta=0.4, mask_non_candidates=False)]
    head = steerx.distill(model, TOKENIZER, stack, PROMPTS, **SMALL)
    assert (head.strength, head.top_k, head.mask_non_candidates) == (1.0, 10, True)
    assert left_over(model, head, *stack) < 0.05


@pytest.mark.parametrize("settings", [{"beta": -1.0}, {"beta": 2.0, "normalize": "minmax"}, {"top_p": 0.3}])
def test_other_rules(model, settings):
    teacher = by_token(**settings)
    head = steerx.distill(model, TOKENIZER, teacher, PROMPTS, **SMALL)
    assert head.strength == teacher.strength and left_over(model, head, teacher) < 0.15


def test_a_processor_of_transformers(model):
    bias = transformers.SequenceBiasLogitsProcessor([[[token], -2.0] for token in range(2, 256, 2)])
    head = steerx.distill(model, TOKENIZER, bias, PROMPTS, **SMALL)
    texts = steerx.complete(model, TOKENIZER, PROMPTS, head, max_new_tokens=12, chat=False, seed=0)
    assert torch.tensor([token % 2 for text in texts for token in text.ids]).float().mean() > 0.75
    assert head.report.teacher == "SequenceBiasLogitsProcessor"


@pytest.mark.filterwarnings("ignore:the head keeps only")  # a random model's states are mostly noise
def test_sasa_is_asked_about_few_candidates_and_the_report_is_true(model, tmp_path):
    sasa = steerx.SASA(model, oracle.random_probe(normalize="center"), 0.3, trace=[])
    with oracle.Forwards(model) as forwards:
        head = steerx.distill(model, TOKENIZER, sasa, PROMPTS, **SMALL)
    assert sasa.trace == [] and sum(rows for rows, tokens in forwards if tokens == 1) < 1500 * 20 * 0.6
    report = head.report
    assert left_over(model, head, sasa) == pytest.approx(report.remaining_kl / report.teacher_kl, rel=0.35)
    head.save(tmp_path)
    assert steerx.load(tmp_path, model).report == report


def test_a_teacher_of_noise_is_reported(model):
    generator = torch.Generator().manual_seed(0)
    noise = steerx.ValueGuidance(lambda step: torch.randn(step.active.shape, generator=generator))
    with pytest.warns(UserWarning, match="keeps only"):
        assert abs(steerx.distill(model, TOKENIZER, noise, PROMPTS, **SMALL).report.kept) < 0.15


def test_built_in_prompts_a_seed_and_no_side_effects():
    model, options = (
        tiny_model("gpt2").to(torch.bfloat16).train(),
        {"states": 300, "rank": 2, "max_new_tokens": 8},
    )
    before = torch.get_rng_state()
    with torch.inference_mode():
        first = steerx.distill(model, TOKENIZER, by_token(), **options)
    again = steerx.distill(model, TOKENIZER, by_token(), **options)
    torch.testing.assert_close(first.head.table, again.head.table, atol=0.02, rtol=0)
    assert torch.get_rng_state().equal(before) and model.training
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("teacher", "options", "message"),
    [
        ([], {}, "at least one"),
        (oracle.random_probe(), {}, "must be a logits processor"),
        (by_token(beta=0.0), {}, "strength 0"),
        (by_token(beta=torch.ones(2)), {}, "beta for each prompt"),
        (lambda ids, scores: scores, {}, "teaches nothing"),
        (by_token(), {"states": 0}, "states"),
        (by_token(), {"rank": 10**6}, "rank"),
        (by_token(), {"prompts": []}, "prompts"),
    ],
)
def test_bad_arguments(model, teacher, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        steerx.distill(model, TOKENIZER, teacher, **{**SMALL, **options})
