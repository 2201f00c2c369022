"""steerx.decode and steerx.generate against transformers' own loop."""

import itertools

import pytest
import torch
import transformers

import steerx
from tests.helpers import oracle
from tests.helpers.decoding import Recorder, ends_rows_at
from tests.helpers.models import EOS, NAMES, tiny_model, tiny_tokenizer
from tests.helpers.oracle import Forwards, prompts, random_probe
from tests.helpers.statistics import assert_sampled_from


@pytest.mark.parametrize("name", NAMES)
def test_greedy_tokens_equal_the_drop_in_route_as_rows_finish(name):
    model = tiny_model(name)
    processors = [steerx.SASA(model, random_probe(normalize="center"), 2.0, 4), ends_rows_at(9, 99, 7, 9)]
    inputs = dict(prompts(5, 2, 4, 5), logits_processor=processors, max_new_tokens=9, repetition_penalty=1.3)
    assert torch.equal(steerx.generate(model, **inputs), model.generate(**inputs))


@pytest.mark.parametrize("name", ["gpt2", "mistral", "jamba"])
def test_unsteered_decoding_equals_generate(name):
    model, options = (
        tiny_model(name),
        {"return_dict_in_generate": True, "output_logits": True, "output_scores": True},
    )
    inputs = dict(prompts(5, 2), max_new_tokens=80, min_new_tokens=80, no_repeat_ngram_size=2, **options)
    ours, theirs = steerx.generate(model, **inputs, optimize=True), model.generate(**inputs)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    for key in ("sequences", "scores", "logits"):
        torch.testing.assert_close(ours[key], theirs[key], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours[-1].layers[-1].keys, theirs[-1].layers[-1].keys, atol=1e-4, rtol=1e-4)


def test_finished_rows_stop_costing(llama, probe):
    processors = [ends_rows_at(6, 8, 7), steerx.SASA(llama, probe)]
    with Forwards(llama) as shapes:
        steerx.generate(llama, **prompts(4, 4, 2), logits_processor=processors, max_new_tokens=9)
    assert [rows for rows, _ in shapes] == [3, 60, 60, 40, 20]


@pytest.mark.parametrize(
    "warpers",
    [{"top_k": 0}, {"top_k": 4, "temperature": 0.7}, {"top_k": 0, "top_p": 0.85}, {"top_k": 5, "min_p": 0.1}],
    ids=str,
)
def test_sampling_has_the_oracles_distribution(llama, warpers):
    """Two tokens out of six, of which two are candidates: most samples begin with an outsider."""
    probe, allowed, text = random_probe(normalize="center"), [1, 2, 3, 4, 5, 6], torch.tensor([9, 8, 7])
    config = transformers.GenerationConfig(do_sample=True, **warpers)
    warp = llama._get_logits_processor(config, 3, logits_processor=[], device="cpu")

    def restrict(_, scores):
        return (scores / 3).masked_fill(
            ~torch.isin(torch.arange(scores.shape[-1]), torch.tensor(allowed)), -torch.inf
        )

    def distribution(*tokens):
        ids = torch.cat([text, torch.tensor(tokens, dtype=torch.long)])
        scores = oracle.next_scores(llama, ids, restrict, oracle.sasa(llama, probe, 0.2, 2))
        return warp(ids[None], scores[None])[0].softmax(dim=0)

    expected = {
        (a, b): float(distribution()[a] * distribution(a)[b]) for a, b in itertools.product(allowed, allowed)
    }
    torch.manual_seed(0)
    options = dict(do_sample=True, num_return_sequences=4000, max_new_tokens=2, **warpers)
    output = steerx.generate(
        llama, text[None], logits_processor=[restrict, steerx.SASA(llama, probe, 0.2, 2)], **options
    )
    assert_sampled_from(output[:, 3:], expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}], ids=str)
def test_other_modes_and_outputs_are_right(llama, probe, options):
    inputs = dict(prompts(5, 2), logits_processor=[steerx.SASA(llama, probe)], max_new_tokens=4, **options)
    inputs.update(return_dict_in_generate=True, output_hidden_states=True)
    ours, theirs = steerx.generate(llama, **inputs), llama.generate(**inputs)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states)
    assert len(ours.hidden_states[-1]) == 3


def test_an_encoder_decoder_with_a_plain_value():
    config = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=16, decoder_start_token_id=0)
    guidance = steerx.ValueGuidance(lambda step: (step.candidate_ids == 5) * 99.0)
    inputs = {
        "attention_mask": torch.tensor([[1, 1, 0]]),
        "logits_processor": [guidance],
        "max_new_tokens": 2,
    }
    output = steerx.generate(
        transformers.T5ForConditionalGeneration(config), torch.tensor([[3, 4, 0]]), **inputs
    )
    assert output.tolist() == [[0, 5, 5]]


@pytest.mark.parametrize("options", [{}, {"use_cache": False}], ids=str)
def test_streamers(llama, probe, options):
    inputs = dict(prompts(4), logits_processor=[steerx.SASA(llama, probe)], max_new_tokens=5, **options)
    theirs, ours, direct = Recorder(), Recorder(), Recorder()
    llama.generate(**inputs, streamer=theirs)
    steerx.generate(llama, **inputs, streamer=ours)
    llama.generate(**inputs, streamer=direct, custom_generate=steerx.decode)
    assert ours.events == direct.events == theirs.events and len(ours.events) == 7


@pytest.mark.parametrize("eos", [EOS, None])
def test_stopping_criteria(llama, probe, eos):
    def stop(input_ids, scores):
        return torch.tensor([6, 8]) <= input_ids.shape[1]

    llama.generation_config.eos_token_id = eos
    inputs = dict(prompts(4, 2), logits_processor=[steerx.SASA(llama, probe)], max_new_tokens=9)
    ours = steerx.generate(llama, **inputs, stopping_criteria=[stop])
    assert ours.shape[1] == 8 and torch.equal(ours, llama.generate(**inputs, stopping_criteria=[stop]))


def test_stop_strings(llama):
    tokenizer = tiny_tokenizer()
    writes_a = steerx.ValueGuidance(
        lambda step: (step.candidate_ids == 64) * 99.0, top_k=None, max_candidates=None
    )
    options = {
        "stop_strings": ["aaa"],
        "tokenizer": tokenizer,
        "logits_processor": [writes_a],
        "max_new_tokens": 9,
    }
    assert (
        tokenizer.decode(steerx.generate(llama, **tokenizer("b", return_tensors="pt"), **options)[0])
        == "baaa"
    )


def test_an_interrupt_leaves_the_model_as_found(llama, probe, run):
    def interrupt(input_ids, scores):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(llama, [steerx.SASA(llama, probe), interrupt], **prompts(4))
    assert oracle.untouched(llama)


def test_bad_arguments(llama):
    with pytest.raises(TypeError, match="optimize"):
        steerx.generate(llama, **prompts(2), optimize="yes", max_new_tokens=1)
    with pytest.raises(TypeError, match="model must be"):
        steerx.generate("gpt2")
