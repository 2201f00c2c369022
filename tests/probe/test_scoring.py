"""`Probe.score`, `score_ids` and `watch`, against one plain forward for each text."""

import pytest
import torch

from steerx import Probe
from steerx.text import padded
from tests.helpers.models import DEPTH
from tests.probe.helpers import NEGATIVES, POSITIVES

TEXTS = ["A fine day", "no", "What a dreadful, long morning"]


def turn(role, content):
    return {"role": role, "content": content}


def by_hand(probe, model, tokenizer, text):
    """The probability after each token."""
    states = []
    with model.transformer.h[DEPTH - 1].register_forward_hook(lambda *call: states.append(call[2])):
        model(torch.tensor([tokenizer.encode(text)]))
    return ((states[0][0].detach() @ probe.weight + probe.bias) * probe.log_odds_scale).sigmoid()


def last(probe, model, tokenizer, texts):
    return torch.stack([by_hand(probe, model, tokenizer, text)[-1] for text in texts])


def test_a_score_is_the_probability_at_the_last_token(model, tokenizer, probe):
    torch.testing.assert_close(probe.score(model, tokenizer, TEXTS), last(probe, model, tokenizer, TEXTS))


def test_watch_gives_every_token_and_ends_in_the_score(model, tokenizer, probe):
    found = probe.watch(model, tokenizer, TEXTS[0])
    assert found[0] == 0.5
    torch.testing.assert_close(found[1:], by_hand(probe, model, tokenizer, TEXTS[0])[1:])
    chat = [turn("user", "Hi"), turn("assistant", "Fine")]
    expected = by_hand(probe, model, tokenizer, "[system]S<eos>[user]Hi<eos>[assistant]Fine")
    torch.testing.assert_close(probe.watch(model, tokenizer, chat, system="S")[1:], expected[1:])


@pytest.mark.parametrize(
    "positions, chosen",
    [(0, [0]), (-2, [-2]), ([1, -1], [1, -1]), (slice(2, 5), [2, 3, 4]), ("all", range(10))],
)
def test_positions_count_from_the_text_after_its_prompt(model, tokenizer, probe, positions, chosen):
    each = by_hand(probe, model, tokenizer, f"Q: {TEXTS[0]}")[3:].logit()
    found = probe.score(model, tokenizer, TEXTS[:1], prompt="Q: ", positions=positions)
    torch.testing.assert_close(found[0], each[list(chosen)].mean().sigmoid())


@pytest.mark.parametrize(
    "settings, written",
    [
        ({}, "{}"),
        ({"prompt_format": "chat_prompt"}, "[user]a<eos>[assistant]b<eos>[user]{}<eos>[assistant]"),
    ],
)
def test_conversations_and_ids_are_read_as_the_examples_were(model, tokenizer, settings, written, tmp_path):
    Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, **settings).save(tmp_path / "probe")
    probe = Probe.load(tmp_path / "probe")
    chats = [[turn("user", "a"), turn("assistant", "b"), turn("user", text)] for text in TEXTS]
    expected = last(probe, model, tokenizer, map(written.format, TEXTS))
    torch.testing.assert_close(probe.score(model, tokenizer, chats), expected)
    rows = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    torch.testing.assert_close(probe.score_ids(model, *padded(rows, "left", model.device)), expected)


def test_ids_without_a_template_are_read_whole(model, tokenizer, probe):
    inputs = tokenizer([*TEXTS, "x"], padding=True, return_tensors="pt")
    found = probe.score_ids(model, inputs.input_ids, inputs.attention_mask)
    torch.testing.assert_close(found, probe.score(model, tokenizer, [*TEXTS, "x"]))


def test_a_probe_of_answers_reads_texts_as_answers(model, tokenizer):
    probe = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, prompts="Well?", system="S")
    expected = last(probe, model, tokenizer, [f"[user]Well?<eos>[assistant]{text}" for text in TEXTS])
    torch.testing.assert_close(probe.score(model, tokenizer, TEXTS, prompt="Well?"), expected)


@pytest.mark.parametrize(
    "texts, settings, error, message",
    [
        (["a", " "], {}, ValueError, r"texts\[1\] is blank"),
        ([], {}, ValueError, "at least one text"),
        ([turn("user", "a")], {}, TypeError, "put a single conversation in a list"),
        (["abc"], {"positions": 3}, ValueError, r"texts\[0\] has 3 tokens"),
        (["abc"], {"positions": "first"}, ValueError, "positions must be"),
    ],
)
def test_bad_input(model, tokenizer, probe, texts, settings, error, message):
    with pytest.raises(error, match=message):
        probe.score(model, tokenizer, texts, **settings)


def test_repeated_texts_do_not_add_confidence(model, tokenizer, probe):
    def repeated(texts):
        return [copy for text in texts for copy in (text, text, f"{text} ", text.upper())]

    other = Probe.fit(model, tokenizer, repeated(POSITIVES), repeated(NEGATIVES))
    assert other.log_odds_scale == pytest.approx(probe.log_odds_scale, rel=1e-4)
