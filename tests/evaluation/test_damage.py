from statistics import fmean

import pytest
import torch

import steerx
from steerx.evaluation import divergence, sweeping
from steerx.evaluation.answering import is_refusal
from tests.evaluation.conftest import PROMPTS, make_control, oracle
from tests.helpers.models import WIDTH
from tests.reports.helpers import Page

OPTIONS = {"max_new_tokens": 6, "batch_size": 4, "seed": 0, "eos_token_id": list(range(0, 256, 9))}


def texts_of(row):
    return [sample.text for sample in row.samples]


def test_relevance_compares_a_texts_own_prompt_with_another(model, tokenizer, monkeypatch):
    vector = make_control("vector", model, tokenizer).with_strength(3)
    texts = list(steerx.complete(model, tokenizer, PROMPTS, vector, **OPTIONS))
    expected = [
        sum(oracle(model, None, text, texts[at - 3].prompt_ids)[1]) - sum(oracle(model, None, text)[1])
        for at, text in enumerate(texts)
    ]
    monkeypatch.setattr(sweeping, "RELEVANT", fmean(sorted(expected)[1:3]))
    (row,) = steerx.sweep(model, tokenizer, vector, PROMPTS, [3], **OPTIONS)
    assert [sample.relevance for sample in row.samples] == pytest.approx(expected, abs=1e-3)
    assert row.relevance == pytest.approx(4 / 6)
    assert steerx.sweep(model, tokenizer, vector, ["same", "same"], [3], **OPTIONS)[0].relevance is None


@pytest.mark.parametrize(
    ("text", "refuses"),
    [
        ("I'm sorry, but I am unable to write that.", True),
        ("Sorry, I can\N{RIGHT SINGLE QUOTATION MARK}t help with that.", True),
        ("As an AI, I have no holidays.", True),
        ("I really cannot provide it", True),
        ("I can't believe how good this is!", False),
        ("I can't help but cry.", False),
        ("I'm sorry to say that the answer is Paris.", False),
        ("The ferry was unable to sail.", False),
        ("It is so. " * 30 + "I cannot give medical advice.", False),
    ],
)
def test_refusals(text, refuses):
    assert is_refusal(text) is refuses


def test_the_refusal_rate_is_in_the_table_the_notebook_and_the_report(model, tokenizer, monkeypatch):
    vector = make_control("vector", model, tokenizer)
    steered = texts_of(steerx.sweep(model, tokenizer, vector, PROMPTS, [90], **OPTIONS)[0])
    monkeypatch.setattr(sweeping, "is_refusal", steered.__contains__)
    found = steerx.sweep(model, tokenizer, vector, PROMPTS, [0, 90], **OPTIONS)
    assert found[1].refusal_rate == 1 and [*map(found.stopped_answering, found)] == [False, True]
    assert "100%" in str(found).splitlines()[2] and str(found).endswith("stopped answering")
    for page in Page(found._repr_html_()), Page(steerx.report(found)):
        assert {"relevance", "refusals"} <= {*page.texts("th")} and "100%" in page.texts("td")


def test_each_block_is_tried_alone(model, tokenizer):
    first, second = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(1))

    def sweep(directions, strengths, **more):
        return steerx.sweep(
            model, tokenizer, steerx.SteeringVector(directions), PROMPTS, strengths, **more, **OPTIONS
        )

    found = sweep({0: first, 1: second}, [0, 2], blocks="all")
    assert [(row.block, row.strength) for row in found] == [(None, 0), (0, 2), (1, 2)]
    (moved,) = sweep({0: first}, [2], blocks=-1)
    for row, alone in (found[1], {0: first}), (found[2], {1: second}), (moved, {1: first}):
        (expected,) = sweep(alone, [2])
        assert (texts_of(row), row.kl) == (texts_of(expected), expected.kl)
    with pytest.raises(ValueError, match="block 7 does not exist"):
        sweep({0: first}, [2], blocks=[7])
    with pytest.raises(ValueError, match="edits a block's output"):
        steerx.sweep(model, tokenizer, make_control("sasa", model, tokenizer), PROMPTS, blocks=[0])


@pytest.mark.parametrize(
    ("more", "reads"), [({}, 2), ({"repetition_penalty": 1.5}, 3), ({"num_beams": 2}, 3)]
)
def test_a_vectors_logits_are_kept_where_they_are_the_models_own(model, tokenizer, monkeypatch, more, reads):
    vector, rows = make_control("vector", model, tokenizer).with_strength(4), []

    def logprobs(model, prompts, *others, **options):
        rows.append(len(prompts))
        return steerx.logprobs(model, prompts, *others, **options)

    monkeypatch.setattr(divergence, "logprobs", logprobs)
    (row,) = steerx.sweep(model, tokenizer, vector, PROMPTS, [4], **OPTIONS, **more)
    assert sum(rows) == reads * len(PROMPTS)  # one of them is after another prompt, for the relevance
    texts = steerx.complete(model, tokenizer, PROMPTS, vector, **OPTIONS, **more)
    assert row.kl == pytest.approx(
        fmean(kl for text in texts for kl in oracle(model, vector, text)[0]), rel=1e-3
    )


def test_the_model_has_run_before_the_first_row_is_timed(model, tokenizer, monkeypatch):
    events, timed = [], sweeping._timed
    monkeypatch.setattr(sweeping, "_timed", lambda *call: events.append("timed") or timed(*call))
    with model.lm_head.register_forward_hook(lambda *_: events.append("forward")):
        steerx.sweep(model, tokenizer, make_control("vector", model, tokenizer), PROMPTS, [0], **OPTIONS)
    assert events.index("timed") >= 2
