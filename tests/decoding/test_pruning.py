"""Scoring only the candidates that can win changes no token and no distribution."""

import math
import zlib

import pytest
import torch
import transformers

import steerx
from steerx.decoding import pruning
from tests.helpers import oracle
from tests.helpers.decoding import ends_rows_at
from tests.helpers.models import EOS, tiny_tokenizer
from tests.helpers.oracle import prompts
from tests.helpers.scorers import guided
from tests.helpers.statistics import assert_sampled_from

TOKENIZER = tiny_tokenizer()


class Hashed:
    """A probability for each text, and a count of the texts scored."""

    def __init__(self):
        self.texts = 0

    def __call__(self, texts):
        self.texts += len(texts)
        return [(zlib.crc32(text.encode()) % 99 + 1) / 100 for text in texts]


def guidance(model, method, scorer, **settings):
    return getattr(steerx, method)(model, TOKENIZER, scorer, returns="probability", **settings)


METHODS = [
    ("FUDGE", {"beta": 1.5}, math.log),
    ("FUDGE", {"beta": 1.5, "invert": True}, lambda p: math.log(1 - p)),
    ("RAD", {"beta": 3.0}, lambda p: p),
    ("RAD", {"beta": -3.0, "invert": True}, lambda p: 1 - p),
]


@pytest.mark.parametrize(("method", "settings", "value"), METHODS)
@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_the_distribution_of_every_three_token_text(llama, method, settings, value, temperature, monkeypatch):
    llama.generation_config.eos_token_id, text = None, torch.tensor([70, 71])
    shift = guided(
        lambda ids: value(Hashed()([TOKENIZER.decode(ids, skip_special_tokens=True)])[0]), settings["beta"], 4
    )
    expected = {(): 1.0}
    for _ in range(3):
        earlier, expected = expected, {}
        for tokens, before in earlier.items():
            scores = oracle.next_scores(
                llama, torch.cat([text, torch.tensor(tokens, dtype=torch.long)]), shift
            )
            best = (scores / temperature).softmax(dim=0).topk(4)
            expected |= {
                (*tokens, t): before * p
                for t, p in zip(best.indices.tolist(), best.values.tolist(), strict=True)
            }
    torch.manual_seed(0)
    monkeypatch.setattr("steerx.decoding.loop.sample", None)  # the route that scores everything
    options = {
        "do_sample": True,
        "temperature": temperature,
        "num_return_sequences": 4000,
        "max_new_tokens": 3,
    }
    processors = [guidance(llama, method, Hashed(), top_k=4, **settings)]
    assert_sampled_from(
        steerx.generate(llama, text[None], logits_processor=processors, **options)[:, 2:], expected
    )


@pytest.mark.parametrize(("method", "settings", "value"), METHODS)
def test_greedy_tokens_are_the_same_from_fewer_texts(llama, method, settings, value):
    few, every = Hashed(), Hashed()
    inputs = {**prompts(5, 2, 4), "max_new_tokens": 12}
    ends = ends_rows_at(8, 99, 11)
    ours = steerx.generate(llama, **inputs, logits_processor=[ends, guidance(llama, method, few, **settings)])
    assert torch.equal(
        ours, llama.generate(**inputs, logits_processor=[ends, guidance(llama, method, every, **settings)])
    )
    assert ours[0, 7] == EOS and 0 < few.texts < every.texts / 2


def test_ties_and_a_beta_for_each_row(llama):
    def flat(_, scores):
        return -(torch.arange(scores.shape[1]) // 4).flip(0).float().expand_as(scores)

    def coarse(texts):
        return [len(text.encode()) % 2 for text in texts]

    rad = steerx.RAD(llama, TOKENIZER, coarse, beta=torch.tensor([1.0, -2.0, 0.0]))
    inputs = {**prompts(5, 2, 4), "max_new_tokens": 5, "logits_processor": [flat, rad]}
    assert torch.equal(steerx.generate(llama, **inputs), llama.generate(**inputs))


@pytest.mark.parametrize(
    ("settings", "warpers", "expected"),
    [
        ({}, [transformers.TemperatureLogitsWarper(0.5), transformers.TopKLogitsWarper(50)], True),
        ({}, [transformers.TopKLogitsWarper(49)], False),
        ({}, [transformers.TopPLogitsWarper(0.9)], False),
        ({"beta": -1.0}, [], False),
        ({"trace": []}, [], False),
        ({"normalize": "minmax"}, [], False),
        ({"mask_non_candidates": False}, [], False),
    ],
)
def test_when_every_value_is_needed(llama, settings, warpers, expected):
    assert (
        pruning.can_be_lazy(guidance(llama, "FUDGE", Hashed(), **settings), warpers, torch.zeros(1, 99))
        is expected
    )


@pytest.mark.hub
@pytest.mark.parametrize("method", ["FUDGE", "RAD"])
def test_greedy_text_on_real_models(method):
    name, classifier = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    steer = getattr(steerx, method)(model, tokenizer, classifier, "POSITIVE", top_k=10)
    inputs = {**tokenizer("The food was awful and", return_tensors="pt"), "max_new_tokens": 8}
    steered = steerx.generate(model, **inputs, logits_processor=[steer])
    assert torch.equal(steered, model.generate(**inputs, logits_processor=[steer]))
    before, after = steer.value.scorer(
        [tokenizer.decode(ids[0]) for ids in (model.generate(**inputs), steered)]
    )
    assert after > before


def test_when_no_candidate_has_a_chance_the_model_decides(llama):
    text = torch.tensor([[70, 71]])
    best = llama(text).logits[0, -1].topk(4)
    expected = dict(zip(zip(best.indices.tolist()), best.values.softmax(dim=0).tolist(), strict=True))
    torch.manual_seed(0)
    options = {"do_sample": True, "num_return_sequences": 1000, "max_new_tokens": 1}
    processors = [guidance(llama, "FUDGE", lambda texts: [0] * len(texts), top_k=4)]
    assert_sampled_from(steerx.generate(llama, text, logits_processor=processors, **options)[:, 2:], expected)


def test_a_value_that_breaks_its_bounds(llama):
    def value(step):
        return torch.full(step.active.shape, 99.0)

    value.bounds = (0, 50)
    with pytest.raises(ValueError, match="outside its bounds"):
        steerx.generate(llama, **prompts(3), logits_processor=[steerx.ValueGuidance(value)], max_new_tokens=1)
