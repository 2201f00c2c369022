"""Memory and work that must not grow, and the limits of docs/reference/data.md. Nothing here is timed."""

import gc
import itertools
import weakref
from collections import Counter
from functools import partial

import pytest
import torch

import steerx
from steerx._support import limits
from steerx.candidates import dropin
from steerx.candidates.cache import ForkableCache, Store
from steerx.candidates.rows import find_rows
from steerx.candidates.session import Session
from steerx.candidates.step import Step
from steerx.hf import linears
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.oracle import prompts, random_probe, untouched
from tests.helpers.scorers import causal, encoder
from tests.helpers.uses import ROUTES, VECTOR
from tests.probe.helpers import NEGATIVES, POSITIVES, random_texts

TOKENIZER = tiny_tokenizer()
INPUTS = prompts(5, 3)
PROCESSORS = {
    "SASA": lambda model: steerx.SASA(model, random_probe(), top_k=4),
    "SASA on a side model": lambda model: steerx.SASA(tiny_model("gpt2"), random_probe(), top_k=4),
    "FUDGE": lambda model: steerx.FUDGE(model, TOKENIZER, encoder(), top_k=4),
    "RAD on its cache": lambda model: steerx.RAD(model, TOKENIZER, causal(), 1, top_k=4),
}


def use_every_route(model, processor, tokens=4):
    for options in ROUTES.values():
        with VECTOR.apply(model, positions="response"):
            model.generate(**INPUTS, logits_processor=[processor], max_new_tokens=tokens, **options)
    model.generate(**INPUTS, logits_processor=[processor], max_new_tokens=tokens, **ROUTES["optimize"])
    steerx.logprobs(
        model,
        INPUTS["input_ids"],
        INPUTS["input_ids"][:, -2:],
        [processor],
        attention_mask=INPUTS["attention_mask"],
    )
    processor.steer(INPUTS["input_ids"], torch.zeros(2, 256), INPUTS["attention_mask"])


@pytest.fixture
def made(monkeypatch):
    """Weak references to every session and cache. The cycle collector is off meanwhile."""
    references = []
    for kind in (Session, ForkableCache, Store):

        def noting(self, *args, init=kind.__init__, **kwargs):
            references.append(weakref.ref(self))
            init(self, *args, **kwargs)

        monkeypatch.setattr(kind, "__init__", noting)
    gc.disable()
    yield lambda: {type(reference()) for reference in references} - {type(None)}
    gc.enable()


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_dropped_processor_frees_its_caches_at_once(made, name):
    model = tiny_model("llama")
    processor = PROCESSORS[name](model)
    use_every_route(model, processor)
    assert Session in made()  # that of the call by hand, which the next such call may continue
    dropped = weakref.ref(processor)
    del processor
    assert dropped() is None
    assert not made()
    assert untouched(model) and not dropin._calls


def test_a_dropped_model_frees_its_packed_weights(made, monkeypatch):
    monkeypatch.setattr(
        linears.packed, "packing_pays", lambda rows, weight: torch.backends.mkldnn.is_available()
    )
    model = tiny_model("llama")
    use_every_route(model, PROCESSORS["SASA"](model))
    assert not made()
    copies = [linears._packed.get(module) for module in model.modules()]
    held = [weakref.ref(item) for item in (model, *model.parameters(), *filter(None, copies))]
    del model, copies
    gc.collect()
    assert not made() and not any(reference() is not None for reference in held)


def test_objects_do_not_pile_up_over_calls(llama):
    def census():
        gc.collect()
        return Counter(map(type, gc.get_objects()))

    processors = [make(llama) for make in PROCESSORS.values()]
    counts = []
    for _ in range(3):  # the first use and the first census fill caches
        for processor in processors:
            use_every_route(llama, processor, tokens=2)
        counts.append(census())
    assert counts[2] - counts[1] == {Counter: 1}


@pytest.mark.parametrize("width", [0, 1, 3])
def test_find_rows(width):
    rows, known = torch.randint(3, (2, 20, width), generator=torch.Generator().manual_seed(0))
    known = known[:12]
    found, index = find_rows(rows, known)
    assert found.tolist() == [row in known.tolist() for row in rows.tolist()]
    assert torch.equal(known[index][found], rows[found])


@pytest.mark.parametrize(
    ("text", "cut"),
    [
        (" ".join(random_texts(400, "abc1", 0, length=4)), True),
        (" ".join(random_texts(400, "abc1", 0, length=4)) + " " * 500 + "b" * 100, False),
        ("a" * 2000, False),
    ],
    ids=["words", "spaces", "one word"],
)
def test_a_scorer_is_given_only_as_much_of_a_long_text_as_it_reads(llama, monkeypatch, text, cut):
    pair = encoder()
    value = steerx.ARGS(llama, TOKENIZER, pair, 1).value
    lengths, outputs = [], value.scorer.outputs
    monkeypatch.setattr(
        value.scorer, "outputs", lambda texts: lengths.extend(map(len, texts)) or outputs(texts)
    )
    ids, candidates = (torch.tensor([TOKENIZER.encode(part)]) for part in (text, "b. "))
    values = value(Step(ids, torch.ones_like(ids), candidates))
    for found, last in zip(values[0], "b. ", strict=True):
        ending = " ".join(pair[1].tokenize(text + last)[-62:])  # the limit of 64, less [CLS] and [SEP]
        inputs = [2, *pair[1].convert_tokens_to_ids(ending.split()), 3]
        torch.testing.assert_close(found, pair[0](torch.tensor([inputs])).logits[0, 1].detach())
    assert not cut or max(lengths) < len(text) / 3


def test_examples_are_tokenised_in_batches(llama, monkeypatch):
    calls, encode = [], type(TOKENIZER).__call__
    monkeypatch.setattr(
        type(TOKENIZER), "__call__", lambda *args, **kw: calls.append(1) or encode(*args, **kw)
    )
    monkeypatch.setattr(type(TOKENIZER), "encode", None)
    steerx.SteeringVector.fit(llama, TOKENIZER, POSITIVES * 20, NEGATIVES * 20, batch_size=140)
    assert 0 < len(calls) < 10


def fit(model, positives=POSITIVES, **options):
    return steerx.Probe.fit(model, TOKENIZER, positives, NEGATIVES, **options)


def fit_wide(model):
    model.config.hidden_size = 65_536
    fit(model)


def evaluation(function, model, texts=POSITIVES, **options):
    return function(model, TOKENIZER, control=VECTOR, prompts=texts, **options)


def whole_vocabulary(model):
    steerx.ARGS(model, TOKENIZER, lambda texts: 1 / 0, top_k=50_000)(
        INPUTS["input_ids"], torch.zeros(2, 50_000)
    )


complete, calibrate, sweep = (
    partial(evaluation, f) for f in (steerx.complete, steerx.calibrate, steerx.sweep)
)
LONG = "x" * (limits.MAX_CHARACTERS + 1)
PAST_A_LIMIT = {
    r"characters in positives\[1\] must be at most 4,000,000": partial(fit, positives=["a", LONG]),
    r"characters in prompts\[0\]": partial(fit, prompts=LONG),
    r"characters in prompts\[1\]": partial(complete, texts=["a", [{"role": "user", "content": LONG}]]),
    "characters in an instruction": partial(sweep, reference=LONG),
    "characters in a text to score": lambda model: steerx.Scorer(encoder(), 1)([LONG]),
    "batch_size must be at most 8,192, got 1,000,000": partial(fit, batch_size=10**6),
    "batch_size must be at most 8,192, got 8,193": partial(complete, batch_size=8193),
    "width must be at most 32,768": fit_wide,
    "at most 2,000,000 prompts": partial(complete, texts=itertools.repeat("a")),
    "prompts times samples must be at most 2,000,000": partial(sweep, samples=10**9),
    "^samples must be at most 2,000,000": partial(calibrate, samples=10**9),
    "strengths must hold .* at most 1,000": partial(sweep, strengths=itertools.count()),
    "max_new_tokens must be at most 1,000,000": partial(sweep, max_new_tokens=10**12),
    "candidates .* must be at most 8,192, got 50,000": whole_vocabulary,
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_before_any_forward(llama, message):
    llama.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=message):
        PAST_A_LIMIT[message](llama)
