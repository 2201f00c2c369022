"""Positions and per-prompt strengths in every way of generating, against the oracle."""

import pytest
import torch

import steerx
from steerx.candidates import routes
from steerx.candidates.prefix import prefill
from steerx.candidates.session import Session
from steerx.hf.caches import cache_argument, new_cache
from steerx.hf.structure import text_stack
from steerx.vectors import Edit, apply_edits
from tests.helpers import oracle
from tests.helpers.graph import compare, device, graph  # noqa: F401 (device is a fixture)
from tests.helpers.models import EOS, NAMES, tiny_model
from tests.helpers.oracle import Spy, prompts
from tests.vectors.helpers import (
    POSITIONS,
    by_hand,
    check_calls,
    expected_scores,
    random_vector,
    watcher,
)

VECTOR = random_vector()
STRENGTHS = [1.5, -2.0]


def steered(model, positions, strengths=STRENGTHS):
    return VECTOR.apply(model, strengths, positions=positions)


@pytest.mark.parametrize("name", NAMES)
def test_architectures(name):
    model, inputs, spy = tiny_model(name), prompts(5, 5 if name in ("mamba", "jamba") else 2), watcher()
    with steered(model, "response"):
        model.generate(**inputs, logits_processor=[spy], max_new_tokens=3)
    check_calls(model, VECTOR, STRENGTHS, "response", inputs, spy)
    assert len(spy.calls) == 3


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 2},
        {"prefill_chunk_size": 3},
        {"num_beams": 3},
        {"num_return_sequences": 2, "do_sample": True},
        {"custom_generate": steerx.decode, "prefill_chunk_size": 2},
    ],
    ids=" ".join,
)
def test_ways_of_generating(llama, positions, options):
    inputs, spy = prompts(5, 1), watcher()
    with steered(llama, positions):
        llama.generate(**inputs, logits_processor=[spy], max_new_tokens=3, **options)
    check_calls(llama, VECTOR, STRENGTHS, positions, inputs, spy, log="num_beams" in options)


@pytest.mark.parametrize("positions", ["prompt", "response"])
def test_a_recurrent_cache_in_chunks(positions):
    model, inputs, spy = tiny_model("mamba"), prompts(3, 3), watcher()
    text = torch.cat([inputs["input_ids"], torch.tensor([[7], [9]])], dim=1)
    with steered(model, positions):
        model.generate(**inputs, logits_processor=[spy], max_new_tokens=2)
    check_calls(model, VECTOR, STRENGTHS, positions, inputs, spy)
    with torch.no_grad(), VECTOR.apply(model, STRENGTHS, positions=positions, prompt_length=3):
        cache = new_cache(text_stack(model))
        name = cache_argument(text_stack(model))
        for token in text.split(1, dim=1):
            logits = model(token, use_cache=True, **{name: cache}).logits[:, -1]
    expected = expected_scores(model, VECTOR, STRENGTHS, positions, inputs, text)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("positions", ["prompt", "response"])
@pytest.mark.parametrize("draft", ["assistant_model", "prompt_lookup_num_tokens"])
def test_assisted_decoding(llama, positions, draft):
    ids = torch.tensor([[5, 6, 7, 5, 6]])
    options = {draft: tiny_model("llama") if draft == "assistant_model" else 3}
    with VECTOR.apply(llama, 2.0, positions=positions):
        output = llama.generate(ids, max_new_tokens=6, **options)
    with by_hand(llama, VECTOR, 2.0, positions, 5):
        assert torch.equal(output, llama.generate(ids, max_new_tokens=6, use_cache=False))
    assert not torch.equal(output, llama.generate(ids, max_new_tokens=6))


@pytest.mark.parametrize("form", ["embeddings", "cache", "cache and new tokens"])
def test_a_prompt_that_is_not_all_token_ids(llama, form):
    inputs, spy = prompts(6), watcher()
    ids, options = inputs["input_ids"], dict(inputs)
    if form == "embeddings":
        options = {"inputs_embeds": llama.get_input_embeddings()(ids).detach()}
    else:
        stack = text_stack(llama)
        options[cache_argument(stack)] = prefill(
            stack, ids[:, :3], torch.ones(1, 3, dtype=torch.long)
        ).cache.cache
        options["input_ids"] = ids if form == "cache" else ids[:, 3:]
    with torch.no_grad(), steered(llama, "response", 2.0):
        output = llama.generate(**options, logits_processor=[spy], max_new_tokens=3)
    for step, (_, _, scores) in enumerate(spy.calls):
        text = torch.cat([ids, output[:, -3:][:, :step]], dim=1)
        expected = expected_scores(llama, VECTOR, [2.0], "response", inputs, text)
        torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-5)


def test_the_negative_prompt_of_classifier_free_guidance_is_a_prompt_of_its_own(llama):
    ids, negative, spy = prompts(6)["input_ids"], prompts(2, seed=1)["input_ids"], watcher()
    with steered(llama, "response", 2.0):
        options = {"guidance_scale": 2.0, "negative_prompt_ids": negative, "max_new_tokens": 3}
        llama.generate(ids, logits_processor=[spy], **options)
    for rows, scores, _ in spy.calls:
        both = []
        for prompt in (ids[0], negative[0]):
            with by_hand(llama, VECTOR, 2.0, "response", len(prompt)):
                both.append(oracle.next_scores(llama, torch.cat([prompt, rows[0, 6:]])).log_softmax(dim=0))
        torch.testing.assert_close(scores[0], 2 * both[0] - both[1], atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("way", ["shared", "chunks", "recomputed", "private cache", "beams"])
def test_candidates_see_the_vector(llama, probe, run, monkeypatch, positions, way):
    if way == "recomputed":
        monkeypatch.setattr(Session, "cacheable", lambda *_: False)
    options = {"private cache": {"use_cache": False}, "beams": {"num_beams": 2}}.get(way, {})
    value = steerx.MarginValue(llama, probe, chunk_size=2 if way in ("chunks", "recomputed") else None)
    spy = Spy(steerx.ValueGuidance(value, 10.0, top_k=3, normalize="softmax", mask_non_candidates=False))
    inputs = prompts(4, 2)
    with steered(llama, positions):
        run(llama, [spy], 3, **inputs, **options)
    shift = oracle.sasa(llama, probe, top_k=3)
    check_calls(llama, VECTOR, STRENGTHS, positions, inputs, spy, shift, log=way == "beams")


def test_equal_prompts_with_different_strengths_never_swap_a_private_cache(llama, probe):
    inputs = {name: rows.repeat(2, 1) for name, rows in prompts(4).items()}
    spy = Spy(steerx.SASA(llama, probe, top_k=3))
    with steered(llama, "all", [0.3, 0.0]):
        llama.generate(**inputs, logits_processor=[spy], max_new_tokens=4, num_beams=3, use_cache=False)
    check_calls(llama, VECTOR, [0.3, 0.0], "all", inputs, spy, oracle.sasa(llama, probe, top_k=3), log=True)


@pytest.mark.parametrize("scorer", ["own", "side"])
def test_strengths_follow_the_rows_that_decode_keeps(llama, probe, scorer):
    model = llama if scorer == "own" else tiny_model("llama")  # the same weights, under the same vector
    inputs, strengths = prompts(4, 3, 2), [1.0, -2.0, 3.0]
    spy = Spy(steerx.SASA(model, probe, top_k=3))
    options = {"logits_processor": [spy], "max_new_tokens": 5, **inputs}
    with steered(llama, "response", strengths), steered(model, "response", strengths):
        ends = [int(llama.generate(**options)[0, 5]), EOS]
        spy.calls.clear()
        with oracle.Forwards(model) as shapes:
            steerx.generate(llama, **options, eos_token_id=ends)
    assert (2 * 3, 1) in shapes  # two rows' candidates
    doubled = [2 * strength for strength in strengths] if scorer == "own" else strengths
    check_calls(
        llama, VECTOR, doubled, "response", inputs, spy, oracle.sasa(llama, probe, top_k=3), ends=ends
    )


@pytest.mark.parametrize("positions", ["prompt", "response"])
def test_logprobs_of_a_continuation(llama, probe, positions):
    inputs, continuation = prompts(4, 2), prompts(3, 3, seed=1)["input_ids"]
    options = {
        "logits_processor": [steerx.SASA(llama, probe, top_k=3)],
        "attention_mask": inputs["attention_mask"],
    }
    with steered(llama, positions):
        actual = steerx.logprobs(llama, inputs["input_ids"], continuation, **options)
    for step in range(3):
        text = torch.cat([inputs["input_ids"], continuation[:, :step]], dim=1)
        scores = expected_scores(
            llama, VECTOR, STRENGTHS, positions, inputs, text, oracle.sasa(llama, probe, top_k=3)
        )
        expected = scores.log_softmax(dim=1).gather(1, continuation[:, step, None])[:, 0]
        torch.testing.assert_close(actual[:, step], expected, atol=2e-4, rtol=1e-5)


def test_a_shorter_prompt_length_makes_the_rest_of_the_prompt_response(llama):
    ids = prompts(6)["input_ids"]
    with VECTOR.apply(llama, 2.0, positions="response", prompt_length=2):
        output = steerx.generate(llama, ids, max_new_tokens=4)
    for length in (2, 6):
        with by_hand(llama, VECTOR, 2.0, "response", length):
            assert torch.equal(output, llama.generate(ids, max_new_tokens=4, use_cache=False)) == (
                length == 2
            )


@pytest.mark.parametrize("cacheable", [True, False])
def test_a_scorer_that_drops_the_oldest_tokens_still_knows_the_prompts_end(probe, monkeypatch, cacheable):
    model, text, ids = tiny_model("gpt2", n_positions=6), prompts(8)["input_ids"], torch.tensor([[3, 4]])
    monkeypatch.setattr(Session, "cacheable", lambda *_: cacheable)
    session = Session(6)
    session.begin_step(text, torch.ones_like(text))
    with torch.no_grad(), steered(model, "response", 2.0):
        actual = session.score(text_stack(model), ids, probe.site, probe.margins, truncate=True)
    with by_hand(model, VECTOR, 2.0, "response", 3):
        states = oracle.states(model, torch.cat([text[:, 3:].expand(2, -1), ids.T], dim=1), probe.site)
    torch.testing.assert_close(actual[0], probe.margins(states))


def test_packed_sequences_are_refused(llama):
    with steered(llama, "response", 1.0), pytest.raises(ValueError, match="packed sequences"):
        llama(prompts(4)["input_ids"], cu_seq_lens_q=torch.tensor([0, 1, 4]))


def test_a_processor_called_by_hand(llama, probe):
    inputs, sasa = prompts(3, 3), steerx.SASA(llama, probe, top_k=3)
    text, scores = prompts(5, 5)["input_ids"], torch.randn(2, 264)
    with steered(llama, "response"):
        results = [sasa(text[:, :length], scores) for length in (3, 4, 5)]
    shifts = (lambda row, _: scores[int(row[0] == text[1, 0])], oracle.sasa(llama, probe, top_k=3))
    expected = expected_scores(llama, VECTOR, STRENGTHS, "response", inputs, text, *shifts)
    torch.testing.assert_close(results[-1], expected, atol=1e-4, rtol=1e-5)


@pytest.mark.filterwarnings("error")
def test_the_route_trial_is_not_upset(llama):
    with steered(llama, "response", [1.0, 2.0, 3.0]):
        assert steerx.route(llama) == "shared" and routes._passed[llama][1].pads_exactly


def test_a_wrong_number_of_strengths_or_too_long_a_prompt_length(llama):
    with steered(llama, "all"), pytest.raises(ValueError, match="strength has 2 entries, for 1 prompts"):
        llama.generate(**prompts(3), num_beams=2, max_new_tokens=1)
    with VECTOR.apply(llama, positions="response", prompt_length=4), pytest.raises(ValueError, match="has 3"):
        llama.generate(**prompts(3), max_new_tokens=1)


def test_a_graph_takes_new_strengths_and_vectors_without_a_capture(device, llama, probe):  # noqa: F811
    model, inputs, texts = llama.to(device), prompts(4, 2), []
    options = {"logits_processor": [steerx.SASA(model, probe, -4.0, 2)], "max_new_tokens": 5}
    for vector, strengths in [(VECTOR, STRENGTHS), (VECTOR, [-3.0, 4.0]), (random_vector(1), STRENGTHS)]:
        with vector.apply(model, strengths, positions="response"):
            texts.append(str(compare(model, inputs, **options)))
    assert graph.capture.call_count == 1
    texts.append(str(compare(model, inputs, **options)))
    assert len(set(texts)) == 4 and oracle.untouched(model)


def test_a_graph_is_never_stale(device, llama):  # noqa: F811
    model, inputs = llama.to(device), prompts(4, 2)
    for outer, options in [
        (VECTOR, {}),
        (VECTOR, {"positions": "prompt"}),
        (VECTOR, {"mode": "project_out"}),
        (random_vector(blocks=[1]), {}),
    ]:
        with outer.apply(model, **options), random_vector(2).apply(model, 2.0):
            compare(model, inputs, max_new_tokens=5)
    assert graph.capture.call_count == 4


def test_an_edit_that_needs_python_takes_the_eager_loop(device, llama):  # noqa: F811
    calls = []
    edit = Edit(0, lambda states, _: calls.append(1) or states, replayable=False)
    with apply_edits(llama.to(device), [edit]):
        steerx.generate(llama, prompts(4)["input_ids"].to(device), max_new_tokens=4, optimize=True)
    assert len(calls) == 4 and graph.capture.call_count == 0
