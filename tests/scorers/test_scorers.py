"""FUDGE, ARGS and RAD against scoring each text from scratch."""

import itertools
import math
from functools import partial

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

import steerx
from steerx.text import Chat, parse_prompt
from tests.helpers import oracle
from tests.helpers.models import EOS, VOCAB, tiny_model, tiny_tokenizer
from tests.helpers.oracle import Forwards, Spy, check_calls, check_generation, prompts
from tests.helpers.scorers import causal, encoder, guided, text_logits

TOKENIZER = tiny_tokenizer()
decode = partial(TOKENIZER.decode, skip_special_tokens=True)
THREE = {0: "bad", 1: "fine", 2: "Good"}
MULTI = {"problem_type": "multi_label_classification"}


def texts(*prompts):
    return dict(TOKENIZER(list(prompts), return_tensors="pt", padding=True))


@pytest.mark.parametrize(
    ("method", "labels", "config", "settings", "value"),
    [
        ("FUDGE", None, {}, {}, lambda z: z.log_softmax(0)[1]),
        ("FUDGE", THREE, {}, {"label": "good", "invert": True}, lambda z: (1 - z.softmax(0)[2]).log()),
        ("FUDGE", THREE, MULTI, {"label": 1}, lambda z: z[1].sigmoid().log()),
        ("FUDGE", {0: "LABEL_0"}, {}, {}, lambda z: z[0].sigmoid().log()),
        ("ARGS", {0: "LABEL_0"}, {}, {}, lambda z: z[0]),
        ("ARGS", THREE, {}, {"label": "fine", "invert": True}, lambda z: 1 - z[1]),
        ("RAD", None, {}, {"label": "POSITIVE"}, lambda z: z.softmax(0)[1]),
        ("RAD", THREE, MULTI, {"label": "bad", "invert": True}, lambda z: 1 - z[0].sigmoid()),
        ("RAD", {0: "LABEL_0"}, {}, {"returns": "score"}, lambda z: z[0].clamp(0, 1)),
    ],
)
def test_methods_and_heads(llama, run, method, labels, config, settings, value):
    pair, inputs = encoder(labels, **config) if labels else encoder(), texts("a good day", "no")
    guidance = getattr(steerx, method)(llama, TOKENIZER, pair, beta=2.0, top_k=5, **settings)
    shift = guided(lambda ids: value(text_logits(pair, decode(ids))), 2.0, 5)
    check_generation(llama, inputs, run(llama, [guidance], **inputs, max_new_tokens=3), shift)


@pytest.mark.parametrize("make", [encoder, causal])
def test_presets_equal_their_spelled_out_forms(llama, make):
    pair, ids, scores = make(), texts("hello")["input_ids"], torch.randn(1, VOCAB)
    scorer = steerx.Scorer(pair, "POSITIVE")
    spelled = {
        steerx.FUDGE: steerx.ValueGuidance(steerx.ClassifierValue(TOKENIZER, scorer), 4.0, 50),
        steerx.ARGS: steerx.ValueGuidance(steerx.RewardValue(TOKENIZER, scorer), 1.0, 10),
        steerx.RAD: steerx.ValueGuidance(
            steerx.RewardValue(TOKENIZER, scorer, probability=True), 10.0, 20, normalize="clamp"
        ),
    }
    for preset, guidance in spelled.items():
        assert torch.equal(preset(llama, TOKENIZER, pair, "POSITIVE")(ids, scores), guidance(ids, scores))
        assert preset(llama, TOKENIZER, scorer, top_p=0.9).top_k is None


def test_every_way_to_name_a_scorer(tmp_path):
    model, tokenizer = pair = encoder()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    samples = ["a much longer text, which needs no padding", "hi", ""]
    expected = torch.stack([text_logits(pair, text).softmax(0)[0] for text in samples])
    pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer)
    for source in (pair, tmp_path, str(tmp_path), loaded, pipeline, (loaded.train(), tokenizer)):
        torch.testing.assert_close(steerx.Scorer(source, "NEGATIVE")(samples), expected)
    assert loaded.training and tokenizer.truncation_side == "right"


@pytest.mark.parametrize(
    ("settings", "given", "expected"),
    [
        ({"returns": "score"}, 3.0, 3.0),
        ({}, -3.0, -3.0),
        ({"returns": "probability"}, 0.25, math.log(0.25)),
        ({"returns": "probability", "invert": True}, 0.25, math.log(0.75)),
        ({"returns": "logit", "invert": True}, 200.0, -200.0),
        ({"invert": True}, math.log(0.25), math.log(0.75)),
    ],
)
def test_what_a_function_returns(llama, settings, given, expected):
    fudge = steerx.FUDGE(llama, TOKENIZER, lambda texts: [given] * len(texts), beta=1.0, top_k=1, **settings)
    assert fudge(texts("a")["input_ids"], torch.zeros(1, VOCAB))[0, 0].item() == pytest.approx(expected)


@pytest.mark.parametrize(("include_prompt", "start"), [(True, "ab"), (False, "")])
def test_the_texts_that_a_scorer_reads(llama, run, include_prompt, start):
    """EOS and ids past the tokenizer add nothing, and half a character reads as U+FFFD."""
    calls, half = [], TOKENIZER.encode("é")[0]

    def prefers_c(texts):
        calls.append(sorted(texts))
        return [99.0 * text.endswith("c") for text in texts]

    args = steerx.ARGS(llama, TOKENIZER, prefers_c, include_prompt=include_prompt)
    allowed = [EOS, VOCAB - 1, half, *TOKENIZER.encode("c")]
    run(llama, [args], **texts("ab"), prefix_allowed_tokens_fn=lambda *_: allowed, max_new_tokens=2)
    assert calls == [[start + said + end for end in ("", "c", "\ufffd")] for said in ("", "c")]


def test_a_special_tokens_name_stays_text():
    scorer = steerx.Scorer(encoder(), 0)
    torch.testing.assert_close(scorer(["a [SEP] b"]), scorer(["a [ sep ] b"]))


@pytest.mark.parametrize(("model_type", "kept"), [("bert", 10), ("roberta", 9)])
def test_past_the_limit_the_oldest_text_goes(llama, run, model_type, kept):
    pair, letters = encoder(model_type=model_type, limit=12), "abcdefghijklmn"
    expected = text_logits(pair, " ".join(letters[-kept:])).softmax(0)[1]
    torch.testing.assert_close(steerx.Scorer(pair, 1)([" ".join(letters)])[0], expected)
    run(llama, [steerx.FUDGE(llama, TOKENIZER, pair, trace=(trace := []))], **texts(" ".join(letters)))
    assert all(step.values.std() > 0 for step in trace)


@pytest.mark.parametrize("make", [encoder, causal])
def test_chunks_and_another_dtype(llama, make):
    inputs, scores, (model, tokenizer) = texts("one", "a second"), torch.randn(2, VOCAB), make()

    def steered(**settings):
        fudge = steerx.FUDGE(llama, TOKENIZER, (model, tokenizer), **settings)
        return fudge.steer(inputs["input_ids"], scores, inputs["attention_mask"])

    expected = steered()
    for chunk_size in (1, 7):
        torch.testing.assert_close(steered(chunk_size=chunk_size), expected, atol=1e-4, rtol=1e-4)
    model.double()
    torch.testing.assert_close(steered(), expected, atol=1e-3, rtol=1e-3)


def causal_shift(model, top_k, limit=1000):
    return guided(lambda ids: model(ids[None, -limit:]).logits[0].softmax(0)[1], 10.0, top_k)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_causal_scorer_keeps_its_cache(llama, run, name, beams):
    pair, inputs = causal(name), prompts(6, 3)
    spy = Spy(steerx.RAD(llama, TOKENIZER, pair, 1, top_k=5))
    with Forwards(pair[0]) as shapes:
        run(llama, [spy], **inputs, num_beams=beams, min_new_tokens=6)
    assert shapes == [(2 * beams, 6)] + [(10 * beams, 1)] * 6
    check_calls(spy, causal_shift(pair[0], 5), inputs["attention_mask"])


@pytest.mark.parametrize("pad", [EOS, None])
def test_a_causal_scorer_reads_eos_as_its_own_forward_does(llama, run, pad):
    pair, inputs = causal(pad_token_id=pad), prompts(6, 3)
    spy, allowed = Spy(steerx.RAD(llama, TOKENIZER, pair, 1, top_k=3)), [EOS, 5, 6]

    def never_ends(_, scores):
        return scores.index_fill(1, torch.tensor([EOS]), -torch.inf)

    with Forwards(pair[0]) as shapes:
        run(llama, [spy, never_ends], **inputs, prefix_allowed_tokens_fn=lambda *_: allowed)
    assert sum(tokens > 1 for _, tokens in shapes) <= 2
    check_calls(spy, causal_shift(pair[0], 3), inputs["attention_mask"])


def test_a_causal_scorer_past_its_limit(llama, run):
    pair, inputs = causal("gpt2", n_positions=12), prompts(9, 3)
    run(llama, [spy := Spy(steerx.RAD(llama, TOKENIZER, pair, 1, top_k=4))], **inputs, min_new_tokens=6)
    check_calls(spy, causal_shift(pair[0], 4, limit=12), inputs["attention_mask"])


def test_a_causal_scorer_with_another_tokenizer_of_equal_size(llama, run):
    pair, inputs = (causal(pad_token_id=None)[0], encoder()[1]), texts("a good day", "no")
    assert len(pair[1]) == len(TOKENIZER)
    shift = guided(lambda ids: text_logits(pair, decode(ids))[0], 1.0, 10)
    check_generation(llama, inputs, run(llama, [steerx.ARGS(llama, TOKENIZER, pair, 0)], **inputs), shift)


def test_a_causal_scorer_with_fewer_embeddings_than_logits(llama):
    pair, ids = causal(vocab_size=EOS + 1), texts("ab")["input_ids"]
    steered = steerx.ARGS(llama, TOKENIZER, pair, 0, top_k=1)(ids, torch.eye(VOCAB)[-1:])
    torch.testing.assert_close(steered[0, -1], 1 + text_logits(pair, "ab")[0])


CHATS = [
    [("user", "Hi there")],
    [("system", "Be brief."), ("user", "Why?")],
    [("user", "One"), ("assistant", "Two"), ("user", "Three\nlines")],
]


def messages(chat):
    return [{"role": role, "content": content} for role, content in chat]


def test_a_chat_reward_model_gets_its_own_template(llama, run):
    model, tokenizer = pair = causal(chat=True)
    rendered = [
        TOKENIZER.apply_chat_template(messages(c), tokenize=False, add_generation_prompt=True) for c in CHATS
    ]
    inputs, trace = texts(*rendered, "Not a chat"), []
    output = run(
        llama, [steerx.ARGS(llama, TOKENIZER, pair, 0, top_k=3, trace=trace)], **inputs, max_new_tokens=2
    )
    for row, chat in enumerate([*CHATS, [("user", "Not a chat")]]):
        for token, value in zip(trace[1].candidate_ids[row], trace[1].values[row], strict=True):
            whole = messages([*chat, ("assistant", decode([output.sequences[row, -2], token]))])
            expected = model(**tokenizer.apply_chat_template(whole, return_tensors="pt")).logits[0, 0]
            torch.testing.assert_close(value, expected, atol=1e-4, rtol=1e-4)


def test_a_response_cannot_end_its_own_turn():
    ids = Chat(causal(chat=True)[1]).encode(messages([("user", "a"), ("assistant", "b<eos>|user: c")]), True)
    assert ids.count(EOS) == 2 and decode(ids) == "user: a|assistant: b<eos>|user: c|"


@pytest.mark.hub
def test_a_real_template_with_a_default_system_prompt():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for chat in map(messages, CHATS):
        assert (
            parse_prompt(
                tokenizer, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            )
            == chat
        )


def test_a_prefix_scorer(llama, run):
    side, words = tiny_model("gpt2"), ["".join(w) for w in itertools.product("abc", repeat=4)]
    scorer = steerx.PrefixScorer.fit(side, TOKENIZER, words, [word.upper() for word in words])
    assert scorer(["bca"]) > 0.7 > 0.3 > scorer(["BCA"])

    def log_probability(ids):
        margin = (
            oracle.states(side, ids[None], scorer.probe.site)[0] @ scorer.probe.weight + scorer.probe.bias
        )
        return torch.nn.functional.logsigmoid(margin * scorer.probe.log_odds_scale)

    spy, inputs = Spy(steerx.FUDGE(llama, TOKENIZER, scorer, top_k=5)), texts("abc", "aB")
    with Forwards(side) as shapes:
        run(llama, [spy], **inputs, min_new_tokens=6)
    assert shapes[-7:] == [(2, 3)] + [(10, 1)] * 6
    check_calls(spy, guided(log_probability, 4.0, 5), inputs["attention_mask"])


@pytest.mark.parametrize(
    ("method", "source", "settings", "message"),
    [
        ("RAD", encoder, {}, r"label is needed.*'NEGATIVE' \(0\), 'POSITIVE' \(1\)"),
        ("FUDGE", lambda: encoder(THREE), {}, "'POSITIVE' is unknown.*'bad'"),
        ("ARGS", lambda: encoder({0: "Ab", 1: "aB"}), {"label": "ab"}, "ambiguous"),
        ("ARGS", encoder, {"label": 2}, "unknown"),
        ("ARGS", encoder, {"label": 1.0}, "label must be"),
        ("ARGS", lambda: encoder()[0], {}, "needs its tokenizer"),
        ("ARGS", lambda: (tiny_model("gpt2"), TOKENIZER), {}, "must be a sequence classifier"),
        ("ARGS", lambda: 3, {}, "a scorer is"),
        ("ARGS", lambda: len, {}, r"returned shape \[\] for 10 texts"),
        ("ARGS", lambda: list, {}, "must return numbers"),
        ("ARGS", lambda: len, {"chat": True}, "chat template"),
        ("ARGS", lambda: len, {"returns": "odds"}, "returns must be"),
        ("FUDGE", lambda: lambda texts: [0.9] * len(texts), {"invert": True}, "not a log-probability"),
        ("RAD", lambda: lambda texts: [2] * len(texts), {"returns": "probability"}, "not a probability"),
    ],
)
def test_mistakes_are_named(llama, method, source, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(steerx, method)(llama, TOKENIZER, source(), **settings)(
            texts("a")["input_ids"], torch.zeros(1, VOCAB)
        )


def test_a_checkpoint_without_a_trained_head_is_refused(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a trained sequence classifier"):
        steerx.Scorer(tmp_path)


@pytest.mark.parametrize("template", ["<eos> $A", "$A <eos>"])
def test_a_causal_scorer_gets_its_own_special_tokens(llama, run, template):
    pair, inputs = causal(pad_token_id=None), texts("a good day")
    pair[1].backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=[("<eos>", EOS)])
    shift = guided(lambda ids: text_logits(pair, decode(ids))[0], 1.0, 10)
    check_generation(llama, inputs, run(llama, [steerx.ARGS(llama, TOKENIZER, pair, 0)], **inputs), shift)


def test_an_encoder_that_sees_padding_is_given_none():
    pair, samples = encoder(model_type="fnet"), ["a longer text", "hi", "ho"]
    expected = torch.stack(
        [pair[0](pair[1](text, return_tensors="pt").input_ids).logits[0] for text in samples]
    )
    torch.testing.assert_close(steerx.Scorer(pair, 0)(samples), expected.softmax(dim=1)[:, 0])


def test_a_prompt_given_as_embeddings(llama, run):
    inputs = {"inputs_embeds": torch.randn(1, 3, llama.config.hidden_size)}
    with pytest.raises(ValueError, match="include_prompt=False"):
        run(llama, [steerx.FUDGE(llama, TOKENIZER, encoder())], **inputs)
    assert run(llama, [steerx.FUDGE(llama, TOKENIZER, encoder(), include_prompt=False)], **inputs).scores


@pytest.mark.parametrize(("method", "score"), [("FUDGE", 0.9), ("RAD", 5.0)])
def test_scores_that_look_like_another_kind(llama, method, score):
    guidance = getattr(steerx, method)(llama, TOKENIZER, lambda texts: [score] * len(texts))
    with pytest.raises(ValueError, match="returns="):
        guidance(texts("a")["input_ids"], torch.zeros(1, VOCAB))
