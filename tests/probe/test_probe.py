from dataclasses import replace

import pytest
import torch

from steerx import Probe
from steerx.hf.structure import Site
from tests.helpers.models import WIDTH, tiny_model
from tests.probe.helpers import NEGATIVES, POSITIVES, PROMPTS, class_states


def last_margins(probe, model, tokenizer, texts):
    return (
        class_states(model, tokenizer, texts, slice(-1, None)) @ probe.weight.double() + probe.bias
    ).float()


def test_evaluate_scores_each_text_in_order(model, tokenizer, probe):
    result = probe.evaluate(model, tokenizer, iter(POSITIVES), NEGATIVES[:5], batch_size=3)
    torch.testing.assert_close(result.positive_scores, last_margins(probe, model, tokenizer, POSITIVES))
    torch.testing.assert_close(result.negative_scores, last_margins(probe, model, tokenizer, NEGATIVES[:5]))


def test_accuracy_and_f1(model, tokenizer, probe):
    texts = POSITIVES + NEGATIVES
    margins = last_margins(probe, model, tokenizer, texts)
    high, low = (
        [t for t, m in zip(texts, margins, strict=True) if (m > 0) == side] for side in (True, False)
    )
    result = probe.evaluate(model, tokenizer, high[:3] + low[:1], high[:2] + low[:4])
    precision, recall = 3 / 5, 3 / 4
    assert result.accuracy == pytest.approx(7 / 10)
    assert result.f1 == pytest.approx(2 * precision * recall / (precision + recall))
    assert probe.evaluate(model, tokenizer, low[:1], low[:1]).f1 == 0


def test_evaluate_uses_the_format_of_the_fit(model, tokenizer):
    probe = Probe.fit(
        model, tokenizer, POSITIVES, NEGATIVES, prompts=PROMPTS, prompt_format="chat_completion"
    )
    chats = [f"[user]{prompt}<eos>[assistant]{text}" for prompt, text in zip(PROMPTS, POSITIVES, strict=True)]
    result = probe.evaluate(model, tokenizer, POSITIVES, NEGATIVES, prompts=PROMPTS)
    torch.testing.assert_close(result.positive_scores, last_margins(probe, model, tokenizer, chats))
    raw = probe.evaluate(model, tokenizer, POSITIVES, NEGATIVES, prompt_format="raw")
    torch.testing.assert_close(raw.positive_scores, last_margins(probe, model, tokenizer, POSITIVES))


@pytest.mark.parametrize(
    ("negatives", "message"), [([], "negatives is empty"), (["a", ""], r"negatives\[1\] is blank")]
)
def test_evaluate_needs_a_score_for_every_text(model, tokenizer, probe, negatives, message):
    with pytest.raises(ValueError, match=message):
        probe.evaluate(model, tokenizer, POSITIVES, negatives)


def test_evaluate_checks_the_model(tokenizer, probe):
    other = tiny_model("gpt2", seed=1)
    with pytest.raises(ValueError, match="allow_transfer=True"):
        probe.evaluate(other, tokenizer, POSITIVES, NEGATIVES)
    result = probe.evaluate(other, tokenizer, POSITIVES, NEGATIVES, allow_transfer=True)
    torch.testing.assert_close(result.positive_scores, last_margins(probe, other, tokenizer, POSITIVES))


def test_margins_are_float32_under_autocast(probe):
    states = torch.randn(2, 3, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        margins = probe.margins(states)
    torch.testing.assert_close(margins, states.float() @ probe.weight + probe.bias)
    with pytest.raises(ValueError, match="states must have shape"):
        probe.margins(states[..., :1])


def test_a_probe_owns_a_float32_copy_of_its_weight():
    weight = torch.ones(4, dtype=torch.float64, requires_grad=True)
    probe = Probe(weight, torch.tensor(2.0), Site("final_norm"))
    weight.data.zero_()
    assert probe.margins(torch.ones(4)) == 6
    assert (probe.weight.dtype, probe.weight.requires_grad) == (torch.float32, False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight", [1.0]),
        ("weight", torch.ones(2, 2)),
        ("weight", torch.ones(0)),
        ("weight", torch.ones(2, dtype=torch.int64)),
        ("weight", torch.tensor([torch.nan])),
        ("weight", torch.tensor([1e300], dtype=torch.float64)),
        ("bias", float("inf")),
        ("bias", "1"),
        ("site", "final_norm"),
        ("normalize", "sigmoid"),
        ("identity", "gpt2"),
        ("log_odds_scale", float("nan")),
        ("prompt_format", "chat"),
    ],
)
def test_bad_fields(probe, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        replace(probe, **{name: value})
