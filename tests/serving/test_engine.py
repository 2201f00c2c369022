import random
from functools import partial

import pytest
import torch

import steerx
from steerx.serving.engine import Engine
from steerx.serving.errors import RequestError
from steerx.serving.limits import Limits
from steerx.serving.sampling import Sampling
from steerx.serving.stops import Stops
from tests.helpers.heads import head_oracle, random_head
from tests.helpers.models import EOS, NAMES, longrope, tiny_model, tiny_tokenizer
from tests.helpers.oracle import Forwards, next_scores, random_probe, sasa, untouched
from tests.helpers.serving import Asked, Custom, alone, every_kind, vector

GREEDY = Sampling(temperature=0)
NO_END = Sampling(temperature=0, logit_bias={EOS: -100})


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(94), k=length)  # printable


def staggered(model, tokenizer, cases, caplog):
    """Each case joins once the one before it has begun to write. All must write what they would alone."""
    engine, asked = Engine(model, tokenizer), []
    for ids, controls, tokens, temperature in reversed(cases):
        then = partial(engine.submit, [asked[0].job]) if asked else None
        sampling = Sampling(temperature=temperature, seed=len(ids))
        asked.insert(0, Asked(ids, tokens, then, controls=controls, sampling=sampling))
    with Forwards(model) as shapes, engine:
        engine.submit([asked[0].job])
        results = [each.result() for each in asked]
    assert results == [alone(model, tokenizer, *case, seed=len(case[0])) for case in cases]
    assert "a batch failed" not in caplog.text
    return shapes


@pytest.mark.parametrize(
    "rule",
    [
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [[token] for token in range(128)]},
        {"suppress_tokens": list(range(128))},
        {"begin_suppress_tokens": list(range(1, 256))},
        {"typical_p": 0.2},
    ],
    ids=lambda rule: next(iter(rule)),
)
def test_the_models_own_rules_hold(llama, tokenizer, rule, caplog):
    case = prompt(60), [], 16, 0.9
    before = alone(llama, tokenizer, *case, seed=60)
    llama.generation_config.update(**rule)
    staggered(llama, tokenizer, [case], caplog)
    assert alone(llama, tokenizer, *case, seed=60) != before


@pytest.mark.parametrize("temperature", [0, 0.9])
def test_every_kind_of_control_writes_what_it_would_alone(llama, tokenizer, temperature, caplog):
    kinds = every_kind(llama, tokenizer)
    stacks = ["", *kinds, "a+b", "outsider+a", "a+head+head2", "head+sasa+a", "sasa+head", "sasa", "b+fudge"]
    stacks += ["sasa+late", "sasa+some", "a+flat", "flat+a"]
    cases = []
    for at, stack in enumerate(stacks):
        controls = [kinds[name] for name in stack.split("+") if name]
        factor = 0.9 if "flat" in stack or "cap" in stack else (1, -0.5, 1.5)[at % 3]
        controls = [each.with_strength(each.strength * factor) for each in controls]
        cases.append((prompt(1 + 7 * at % 19, at), controls, 8 + 5 * at % 11, temperature))
    shapes = staggered(llama, tokenizer, cases, caplog)
    assert any(4 < rows < 20 and rows != 7 for rows, _ in shapes)  # shared, and not a row's candidates
    plain = [alone(llama, tokenizer, ids, [], *rest, seed=len(ids)) for ids, _, *rest in cases[1:]]
    steered = [alone(llama, tokenizer, *case, seed=len(case[0])) for case in cases[1:]]
    assert all(one != other for one, other in zip(plain, steered, strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_rows_join_and_leave_on_every_architecture(name, tokenizer, caplog):
    model = tiny_model(name)
    head, exact = steerx.ValueHead(model, random_head(), 2.0), steerx.SASA(model, random_probe(), top_k=5)
    cases = [
        (prompt(2), [vector(0)], 12, 0),
        (prompt(9), [], 4, 0),
        (prompt(1), [head, vector(1)], 9, 0),
        (prompt(3), [exact], 4, 0),
    ]
    assert {(2, 1), (3, 1)} & set(staggered(model, tokenizer, cases, caplog))


def test_a_gate_reads_each_requests_own_prompt(llama, tokenizer, caplog):
    examples = ([f"{'ab' * count}{word}" for count in range(1, 21)] for word in ("ZZZZZ", "hhhhh"))
    probe = steerx.Probe.fit(llama, tokenizer, *examples, recipe="topic")
    on, off = tokenizer.encode("ababZZZZZ"), tokenizer.encode("abhhhhh")
    inner = [vector(0), steerx.SASA(llama, random_probe(), 30.0)]
    cases = [(ids, [control.when(probe)], 7, 0) for control in inner for ids in (on, off)]
    staggered(llama, tokenizer, cases, caplog)
    for control in inner:
        gated = [alone(llama, tokenizer, ids, control.when(probe), 7) for ids in (on, off)]
        assert gated == [alone(llama, tokenizer, on, control, 7), alone(llama, tokenizer, off, None, 7)]


def test_a_control_on_one_part_of_the_reply_switches_within_a_batch(llama, caplog):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    opening, closing = tokenizer.encode("<think></think>")

    def close(input_ids, scores):
        bias = torch.tensor([[-1e3, 1e3 if input_ids.shape[1] == 8 else -1e3]])
        return scores.index_add(1, torch.tensor([opening, closing]), bias)

    controls = [vector(0).only(part, tokenizer) for part in ("reasoning", "answer")]
    cases = [([5, 6, 7, opening], [control, Custom(close)], 10, 0) for control in [*controls, vector(0)]]
    assert (3, 1) in staggered(llama, tokenizer, cases, caplog)
    assert len({alone(llama, tokenizer, *case) for case in cases}) == 3


def test_a_long_text_does_not_change_the_rotary_scale_of_a_short_one(tokenizer, caplog):
    cases = [(prompt(2), [], 8, 0), (prompt(10), [vector(0)], 8, 0), (prompt(3), [], 6, 0)]
    model = tiny_model("phi3", **longrope(12))
    model.generation_config.use_cache = False  # transformers 5.17's generate loses the text at the switch
    staggered(model, tokenizer, cases, caplog)


@pytest.mark.filterwarnings("ignore:.*cannot use a cache")
def test_a_model_without_a_usable_cache_is_served_too(tokenizer, caplog):
    model = tiny_model("rwkv", attention_hidden_size=32)
    assert steerx.route(model) == "recomputed"
    staggered(model, tokenizer, [(prompt(2), [vector(0)], 5, 0), (prompt(5), [], 4, 0)], caplog)


def test_a_model_whose_cache_fails_the_trial_is_tried_once(tokenizer):
    model, asked = tiny_model("llama"), Asked(prompt(3), 3, sampling=NO_END)
    model.model.layers[0].register_forward_hook(lambda _, args, states: states.cumsum(1))  # no cache has this
    with pytest.warns(UserWarning, match="cannot use a cache"):
        engine = Engine(model, tokenizer)
    with Forwards(model) as shapes, engine:
        engine.submit([asked.job])
        asked.result()
    assert shapes == [(1, 3), (1, 4), (1, 5)]


def test_a_mixed_batch_follows_the_formulas(llama, tokenizer):
    head, probe = random_head(), random_probe()
    pairs = [
        (steerx.ValueHead(llama, head, 2.0), head_oracle(llama, head, 2.0)),
        (steerx.SASA(llama, probe, 30.0), sasa(llama, probe, 30.0)),
    ]
    asked = [Asked(prompt(5), 6, controls=[control], sampling=GREEDY) for control, _ in pairs]
    with Engine(llama, tokenizer) as engine:
        engine.submit([Asked(prompt(8), 9).job, *(each.job for each in asked)])
        texts = [each.result()[0] for each in asked]
    for text, (_, shift) in zip(texts, pairs, strict=True):
        ids = torch.tensor(prompt(5))
        for _ in range(6):
            ids = torch.cat([ids, next_scores(llama, ids, shift).argmax()[None]])
        assert text == tokenizer.decode(ids[5:][ids[5:] < EOS])


def test_different_vectors_and_heads_take_one_forward_a_token(llama, tokenizer):
    def controls(seed):
        return [vector(seed).with_strength(seed - 2.5), steerx.ValueHead(llama, random_head(seed), 1.0)]

    asked = [Asked(prompt(3 + seed), 5, controls=controls(seed), sampling=NO_END) for seed in range(6)]
    engine = Engine(llama, tokenizer)
    engine.submit([each.job for each in asked])
    with Forwards(llama) as shapes, engine:
        assert [each.result()[1] for each in asked] == [5] * 6
    assert shapes == [*((1, 3 + seed) for seed in range(6)), *[(6, 1)] * 4]


def test_different_probes_share_one_forward_over_their_candidates(llama, tokenizer, caplog):
    def controls(seed):
        return [steerx.SASA(llama, random_probe(seed), 30 - 25 * seed), vector(seed)][: 1 + seed % 2]

    asked = [Asked(prompt(3 + seed), 5, controls=controls(seed), sampling=GREEDY) for seed in range(3)]
    engine = Engine(llama, tokenizer)
    engine.submit([each.job for each in asked])
    with Forwards(llama) as shapes, engine:
        results = [each.result() for each in asked]
    assert results == [alone(llama, tokenizer, prompt(3 + seed), controls(seed), 5) for seed in range(3)]
    assert shapes.count((60, 1)) == 4 and shapes.count((20, 1)) == 3 and untouched(llama)


def test_exact_guidance_takes_one_forward_a_token(llama, tokenizer):
    asked = Asked(prompt(3), 5, controls=[steerx.SASA(llama, random_probe())], sampling=NO_END)
    engine = Engine(llama, tokenizer)
    with Forwards(llama) as shapes, engine:
        engine.submit([asked.job])
        asked.result()
    assert shapes == [(1, 3), *[(20, 1)] * 5]


def test_a_short_job_overtakes_a_long_one_and_a_cancelled_one_stops(llama, tokenizer):
    engine = Engine(llama, tokenizer)
    last = Asked(prompt(2), 3, sampling=NO_END)
    short = Asked(prompt(4), 3, sampling=NO_END)
    long = Asked(prompt(3), 400, partial(engine.submit, [short.job]), sampling=NO_END)
    with Forwards(llama) as shapes, engine:
        engine.submit([long.job])
        short.result()
        engine.cancel([long.job])
        engine.submit([last.job])
        last.result()
    assert not long.ended.is_set() and shapes[-3:] == [(1, 2), (1, 1), (1, 1)]
    assert engine.load() == {"running": 0, "waiting": 0}


def test_jobs_wait_for_a_place_and_a_full_queue_refuses(llama, tokenizer):
    engine = Engine(llama, tokenizer, Limits(batch=2, queue=3))
    asked = [Asked(prompt(2 + at), 4, sampling=NO_END) for at in range(6)]
    engine.submit([each.job for each in asked[:5]])
    with pytest.raises(RequestError, match="busy"):
        engine.submit([asked[5].job])
    engine.cancel([asked[0].job])
    engine.submit([asked[5].job])
    with Forwards(llama) as shapes, engine:
        assert [each.result()[1] for each in asked[1:]] == [4] * 5
    assert max(rows for rows, _ in shapes) == 2 and not asked[0].updates


def test_a_long_prompt_is_not_padded_onto_many_short_ones(llama, tokenizer):
    asked = [Asked(prompt(length), 3, sampling=NO_END) for length in [*[2] * 12, 450]]
    engine = Engine(llama, tokenizer)
    engine.submit([each.job for each in asked])
    with Forwards(llama) as shapes, engine:
        assert [each.result()[1] for each in asked] == [3] * 13
    assert shapes[13:] == [(12, 1), (1, 1)] * 2


def failing_after(calls, result):
    count = iter(range(10_000))

    def function(first, second):
        if next(count) >= calls:
            raise KeyError("broken")
        return result(first, second)

    return function


@pytest.mark.parametrize(
    "make",
    [
        lambda: Custom(processor=failing_after(3, lambda ids, scores: scores)),
        lambda: Custom(change=failing_after(3, lambda states, strength: states)),
        lambda: Custom(change=lambda states, strength: states * (torch.nan if len(states) > 1 else 1)),
        lambda: Custom(processor=lambda ids, scores: scores.fill_(torch.nan)),
        lambda: steerx.SteeringVector({0: torch.ones(5)}),
    ],
    ids=["processor raises", "edit raises", "edit gives NaN", "scores are NaN", "cannot attach"],
)
def test_a_failing_control_fails_its_own_job_alone(llama, tokenizer, make):
    cases = [(prompt(4), [vector(0)], 9, 0.8), (prompt(6), [], 9, 0.8)]
    good = [Asked(ids, 9, controls=each, sampling=Sampling(0.8, seed=1)) for ids, each, _, _ in cases]
    bad, engine = Asked(prompt(5), 9, controls=[make()], sampling=NO_END), Engine(llama, tokenizer)
    engine.submit([good[0].job, bad.job, good[1].job])
    with engine:
        results = [each.result() for each in good]
        assert bad.last().error is not None and engine.is_alive
    assert results == [alone(llama, tokenizer, *case, seed=1) for case in cases]


def test_jobs_that_a_stopping_engine_drops_are_told(llama, tokenizer):
    asked = Asked(prompt(3), 500, sampling=NO_END)
    with Engine(llama, tokenizer) as engine:
        engine.submit([asked.job])
    assert "stopped" in str(asked.last().error)
    with pytest.raises(RequestError, match="stopped"):
        engine.submit([asked.job])


def test_presence_and_frequency_penalties_follow_openais_formula():
    (penalty,) = Sampling(presence_penalty=0.5, frequency_penalty=0.25).penalties(prompt_length=2)
    scores = penalty(torch.tensor([[0, 1, 1, 3, 3, 3]]), torch.zeros(1, 4))
    assert scores.tolist() == [[0, -0.75, 0, -1.25]]


@pytest.mark.parametrize("size", [1, 2, 3, 20])
@pytest.mark.parametrize(
    ("stops", "shown"), [(["aab"], "xa"), (["by", "ab"], "xaa"), (["yz!", ""], "xaaabyz"), (["x"], "")]
)
def test_no_part_of_a_stop_string_is_shown_however_the_text_is_cut(stops, shown, size):
    text, reader, pieces = "xaaabyz", Stops(stops), []
    for at in range(0, len(text), size):
        if not reader.found:
            pieces.append(reader.feed(text[at : at + size], at + size >= len(text)))
    assert "".join(pieces) == shown and reader.found == (shown != text)
