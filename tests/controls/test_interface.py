"""A control that is defined outside steerx works everywhere, and steerx's own have the same interface."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import steerx
from steerx.cli import main
from steerx.controls import control, describe
from tests.helpers.models import WIDTH, tiny_tokenizer
from tests.helpers.oracle import prompts, untouched
from tests.helpers.outside import Favour

TOKENS = torch.arange(64, 90)
FAVOUR = Favour(TOKENS, 2.0)
PROMPTS = ["One", "And two", "Three, at last"]
GREEDY = {"max_new_tokens": 6, "do_sample": False}


def bias(strength):
    """The same in transformers' own terms."""
    return {"sequence_bias": {(int(token),): float(strength) for token in TOKENS}}


@torch.no_grad()
def distributions(model, text, strength):
    """The plain and the steered log-probabilities ``[T, V]`` along a completion."""
    plain = model(torch.tensor([text.prompt_ids + text.ids[:-1]])).logits[0, -len(text.ids) :]
    steered = plain.clone()
    steered[:, TOKENS] += strength
    return plain.log_softmax(dim=-1), steered.log_softmax(dim=-1)


def mean_kl(model, texts, strength):
    pairs = [distributions(model, text, strength) for text in texts]
    return float(torch.cat([(after.exp() * (after - before)).sum(dim=-1) for before, after in pairs]).mean())


@pytest.mark.parametrize("beams", [1, 3])
def test_generate(llama, beams):
    inputs = {**prompts(5, 2), **GREEDY, "num_beams": beams}
    output = steerx.generate(llama, **inputs, control=FAVOUR)
    assert torch.equal(output, llama.generate(**inputs, **bias(2)))
    assert not torch.equal(output, llama.generate(**inputs))


def test_complete_explain_sweep_and_calibrate(llama):
    tokenizer = tiny_tokenizer()
    texts = list(steerx.complete(llama, tokenizer, PROMPTS, FAVOUR, **GREEDY))
    assert texts == list(steerx.complete(llama, tokenizer, PROMPTS, **GREEDY, **bias(2)))

    explained = steerx.explain(llama, tokenizer, FAVOUR, texts[0]).tokens
    for name, rows in zip(("before", "after"), distributions(llama, texts[0], 2), strict=True):
        expected = rows[range(len(rows)), texts[0].ids].exp().tolist()
        assert [getattr(token, name) for token in explained] == pytest.approx(expected, rel=1e-3)

    plain, steered = steerx.sweep(llama, tokenizer, FAVOUR, PROMPTS, [0, 2], **GREEDY)
    assert plain.kl == 0 and steered.kl == pytest.approx(mean_kl(llama, texts, 2), rel=1e-3)

    strength = steerx.calibrate(llama, tokenizer, FAVOUR, PROMPTS, 0.2, **GREEDY)
    texts = steerx.complete(llama, tokenizer, PROMPTS, FAVOUR.with_strength(strength), **GREEDY)
    assert mean_kl(llama, texts, strength) == pytest.approx(0.2, rel=0.2)


def test_the_command_line_finds_the_kind_by_its_entry_point(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    FAVOUR.save("favour/")
    monkeypatch.delitem(control.defined_kinds, Favour.kind)
    with pytest.raises(ValueError, match="install the package that defines it"):
        steerx.load("favour", llama)

    package = tmp_path / "favour-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: favour\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[steerx.controls]\ntests.favour = tests.helpers.outside:Favour\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert describe("favour")["settings"] == {"strength": 2.0}
    assert steerx.load("favour", llama).tokens.equal(TOKENS)

    for part in llama, tiny_tokenizer():
        part.save_pretrained("model")
    capsys.readouterr()
    assert (
        main(
            [
                "generate",
                "--model=model",
                "--control=favour",
                "--temperature=0",
                "--tokens=6",
                "--json",
                "One",
            ]
        )
        == 0
    )
    (expected,) = steerx.complete(llama, tiny_tokenizer(), ["One"], **GREEDY, **bias(2))
    assert json.loads(capsys.readouterr().out)["text"] == expected.text
    assert main(["inspect", "favour"]) == 0 and "tests.favour" in capsys.readouterr().out


@pytest.fixture
def controls(llama, probe):
    vector = steerx.SteeringVector({0: torch.linspace(-1, 1, WIDTH)}, strength=3)
    return {"vector": vector, "sasa": steerx.SASA(llama, probe, 30, mask_non_candidates=True), "own": FAVOUR}


def test_each_thread_gets_its_own_control(llama, controls):
    def write(control):
        return steerx.generate(llama, **prompts(4, 2), **GREEDY, control=control).tolist()

    choices = [None, *controls.values(), list(controls.values())]
    alone = list(map(write, choices))
    assert len(set(map(str, alone))) == len(choices)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, choices * 4)) == alone * 4
    assert untouched(llama)


@pytest.mark.parametrize("name", ["vector", "sasa", "own"])
def test_strength_repr_and_strength_0(llama, controls, name, tmp_path):
    given = controls[name]
    before, weaker = given.strength, given.with_strength(0.25)
    assert (given.strength, weaker.strength, type(weaker)) == (before, 0.25, type(given))
    assert repr(weaker).startswith(type(given).__name__) and "0.25" in repr(weaker)
    weaker.save(tmp_path)
    assert steerx.load(tmp_path, llama).strength == 0.25

    ids = prompts(4)["input_ids"]
    assert steerx.logprobs(llama, ids, ids, control=given.with_strength(0)).equal(
        steerx.logprobs(llama, ids, ids)
    )


def test_a_vector_among_the_processors_says_where_it_belongs(llama, controls):
    with pytest.raises(TypeError, match=r"SteeringVector is not a logits processor.*control="):
        llama.generate(**prompts(4), **GREEDY, logits_processor=[controls["vector"]])


def test_only_a_vector_is_saved_as_gguf(controls, tmp_path):
    with pytest.raises(ValueError, match="GGUF holds only steering vectors"):
        controls["sasa"].save(tmp_path / "x.gguf")
    assert not list(tmp_path.iterdir())
