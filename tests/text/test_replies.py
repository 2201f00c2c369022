"""Reasoning and answer come apart, for the caller and for a scorer."""

import random

import pytest
import torch

import steerx
from steerx.text import Chat, ReplyDecoder, decode_reply
from tests.helpers.models import EOS, tiny_model, tiny_tokenizer
from tests.helpers.templates import REPLIES, chat, dictating, templated

each_template = pytest.mark.parametrize("name", REPLIES)


@each_template
def test_a_completion_has_its_reasoning_apart(name):
    tokenizer = templated(name)
    script = [dictating([*tokenizer.encode(REPLIES[name]), EOS])]
    found = next(steerx.complete(tiny_model("llama"), tokenizer, ["Hi"], logits_processor=script))
    assert (found.reasoning, found.text) == ("Hm.", "Yes.")


@each_template
def test_streamed_pieces_add_up_to_the_whole(name):
    tokenizer, draw = templated(name), random.Random(0)
    prompt, reply = Chat(tokenizer).encode(chat("U1")), tokenizer.encode(REPLIES[name])
    for _ in range(50):
        ids = reply[: draw.randrange(len(reply) + 1)] + tokenizer.encode("語 <")[: draw.randrange(6)]
        decoder = ReplyDecoder(tokenizer, prompt)
        pieces = [*(decoder.feed([token]) for token in ids), decoder.finish()]
        assert tuple(map("".join, zip(*pieces, strict=True))) == decode_reply(tokenizer, prompt, ids)


@pytest.mark.parametrize(
    "messages, options, reply, expected",
    [
        (chat("U1"), {}, "Unfinished", ("", "Unfinished")),
        (chat("U<think>"), {"enable_thinking": False}, "Use <think>.", ("Use <think>.", "")),
        (chat("U1", "Astarted"), {}, " on", (" on", "")),
        ([*chat("U1"), {"role": "assistant", "content": "<think>So"}], {}, " on</think>A", ("A", " on")),
    ],
)
def test_the_prompt_says_which_part_comes_first(messages, options, reply, expected):
    tokenizer = templated("opens")
    assert (
        decode_reply(tokenizer, Chat(tokenizer, options).encode(messages), tokenizer.encode(reply))
        == expected
    )


def test_a_model_without_markers_has_no_reasoning():
    tokenizer = tiny_tokenizer()
    assert decode_reply(tokenizer, [], tokenizer.encode(" <think>a</think>")) == (" <think>a</think>", "")


@each_template
@pytest.mark.parametrize("include_prompt, before", [(True, "Hi\n"), (False, "")])
def test_a_scorer_sees_the_answer_alone(name, include_prompt, before):
    model, tokenizer, seen = tiny_model("llama"), templated(name), []

    def scorer(texts):
        seen.extend(texts)
        return torch.zeros(len(texts))

    control = steerx.ARGS(model, tokenizer, scorer, top_k=1, include_prompt=include_prompt)
    script = [dictating([*tokenizer.encode(REPLIES[name]), EOS])]
    next(steerx.complete(model, tokenizer, ["Hi"], control, logits_processor=script))
    assert [*dict.fromkeys(text for text in seen if text != before)] == [
        before + "Yes."[:n] for n in (1, 2, 3, 4)
    ]
