import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import steerx
from steerx import ValueHead
from steerx._support import storage
from steerx.controls import describe
from tests.helpers import oracle
from tests.helpers.decoding import ends_rows_at
from tests.helpers.heads import head_oracle, random_head
from tests.helpers.models import EOS, tiny_model, tiny_tokenizer

SCORES = {"max_new_tokens": 5, "output_scores": True, "return_dict_in_generate": True}
LOOPS = pytest.mark.parametrize("own_loop", [False, True], ids=["model.generate", "steerx.generate"])


def loop(model, own):
    return partial(steerx.generate, model) if own else model.generate


@LOOPS
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "granite", "jamba", "peft"])
def test_padded_rows_equal_the_oracle(name, own_loop):
    model, head, inputs = tiny_model(name), random_head(), oracle.prompts(6, 3)
    output = loop(model, own_loop)(**inputs, logits_processor=[ValueHead(model, head, 2.0)], **SCORES)
    oracle.check_generation(model, inputs, output, head_oracle(model, head, 2.0), atol=5e-4)


@LOOPS
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_it_adds_no_forward(options, own_loop):
    model, head, inputs = tiny_model("llama"), random_head(), oracle.prompts(6, 3)
    spy = oracle.Spy(ValueHead(model, head, 2.0))
    run = partial(loop(model, own_loop), **inputs, min_new_tokens=5, max_new_tokens=5, **options)
    steerx.route(model)
    with oracle.Forwards(model) as plain:
        run()
    with oracle.Forwards(model) as steered:
        run(logits_processor=[spy])
    assert steered == plain
    oracle.check_calls(spy, head_oracle(model, head, 2.0), inputs["attention_mask"])


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_without_the_usual_cache_it_reads_the_text_itself(options):
    model, head, inputs = tiny_model("llama"), random_head(), oracle.prompts(6, 3)
    output = model.generate(**inputs, logits_processor=[ValueHead(model, head, 2.0)], **SCORES, **options)
    oracle.check_generation(model, inputs, output, head_oracle(model, head, 2.0))


def test_assisted_decoding_writes_the_steered_text():
    model = tiny_model("llama")
    steered = {"logits_processor": [ValueHead(model, random_head(), 2.0)], "max_new_tokens": 8}
    ids = torch.tensor([[1, 2, 3, 1, 2, 3, 1, 2]])
    assert model.generate(ids, prompt_lookup_num_tokens=3, **steered).equal(model.generate(ids, **steered))


def test_a_call_by_hand_ignores_other_forwards():
    model, head = tiny_model("gpt2"), random_head()
    spy, ids = oracle.Spy(ValueHead(model, head, 2.0)), oracle.prompts(6, 6)["input_ids"]
    for length in (4, 5, 6, 3):
        with torch.no_grad():
            scores = model(ids[:, :length]).logits[:, -1]
            model(ids.flip(1))
        spy(ids[:, :length], scores)
    oracle.check_calls(spy, head_oracle(model, head, 2.0), torch.ones_like(ids))


@LOOPS
@pytest.mark.parametrize("head_first", [False, True])
def test_it_stacks_with_sasa(head_first, own_loop):
    model, head, probe, inputs = (
        tiny_model("llama"),
        random_head(),
        oracle.random_probe(),
        oracle.prompts(5, 2),
    )
    order = slice(None, None, 1 if head_first else -1)
    processors = [ValueHead(model, head, 1.0), steerx.SASA(model, probe)][order]
    output = loop(model, own_loop)(**inputs, logits_processor=processors, **SCORES)
    shifts = [head_oracle(model, head, 1.0), oracle.sasa(model, probe)][order]
    oracle.check_generation(model, inputs, output, *shifts)


def test_rows_that_finish_early_do_not_disturb_the_others():
    model, inputs = tiny_model("llama"), oracle.prompts(4, 2, 3)
    options = {"logits_processor": [ends_rows_at(6, 12, 8), ValueHead(model, random_head(), 3.0)]}
    ours = steerx.generate(model, **inputs, max_new_tokens=9, **options)
    assert ours.equal(model.generate(**inputs, max_new_tokens=9, **options))
    assert (ours[0, 5:] == EOS).all()


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("mask", [False, True])
def test_a_large_batch_samples_the_same_without_a_copy_of_the_scores(mask, ties, monkeypatch):
    model, inputs = tiny_model("llama", vocab_size=600), oracle.prompts(4, 2, 3, 4)
    head = ValueHead(model, random_head(tokens=600, mask_non_candidates=mask), torch.tensor([1.0, -2, 0, 3]))
    earlier = [lambda _, scores: scores.clamp(max=-1)] * ties + [ends_rows_at(6, 99, 8, 99)]
    options = {"do_sample": True, "top_k": 30, "temperature": 1.5, "max_new_tokens": 9, "seed": 0}
    write = partial(steerx.generate, model, **inputs, logits_processor=[*earlier, head], **options)
    expected, whole = write(), mock.Mock(wraps=steerx.ops.head_shift)
    monkeypatch.setattr("steerx.decoding.narrowing._LARGE_BYTES", 0)
    monkeypatch.setattr(steerx.ops, "head_shift", whole)
    assert write().equal(expected) and whole.called == ties


def test_threads_keep_their_own_states():
    model = tiny_model("llama")
    head = ValueHead(model, random_head(), 3.0)

    def write(seed):
        return model.generate(
            **oracle.prompts(5, seed=seed), logits_processor=[head], max_new_tokens=12
        ).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, range(4))) == list(map(write, range(4)))


@pytest.mark.parametrize("trace", [None, []])
def test_a_prompt_at_beta_zero_keeps_every_token(trace):
    model, inputs = tiny_model("gpt2"), oracle.prompts(4, 4)
    head = ValueHead(model, random_head(mask_non_candidates=True), torch.tensor([0.0, 2.0]), trace=trace)
    scores = model.generate(**inputs, logits_processor=[head], **SCORES).scores[0]
    assert scores[0].equal(model.generate(**inputs, **SCORES).scores[0][0])
    assert scores[1].isfinite().sum() == 20
    with pytest.raises(ValueError, match="2 entries"):
        model.generate(**oracle.prompts(4), logits_processor=[head], num_beams=2, max_new_tokens=1)


def test_a_trace_records_the_same_shift():
    model, head, inputs, trace = tiny_model("gpt2"), random_head(), oracle.prompts(5, 3), []
    output = steerx.generate(model, **inputs, control=ValueHead(model, head, 2.0, trace=trace), **SCORES)
    oracle.check_generation(model, inputs, output, head_oracle(model, head, 2.0))
    for step, scores in zip(trace, output.scores, strict=True):
        torch.testing.assert_close(scores.gather(1, step.candidate_ids), step.scores + 2 * step.normalized)


def test_logprobs_take_one_forward():
    model, head, inputs = tiny_model("llama"), random_head(), oracle.prompts(5, 3)
    control, continuation = ValueHead(model, head, 2.0), oracle.prompts(4, 4, seed=1)["input_ids"]
    ids, mask = inputs.values()
    with oracle.Forwards(model) as forwards:
        found = steerx.logprobs(model, ids, continuation, control=control, attention_mask=mask)
    assert len(forwards) == 1
    for row in range(2):
        for step, token in enumerate(continuation[row]):
            text = torch.cat([oracle.unpadded(ids[row], mask[row]), continuation[row, :step]])
            expected = oracle.next_scores(model, text, head_oracle(model, head, 2.0)).log_softmax(dim=0)
            assert found[row, step].item() == pytest.approx(expected[token].item(), abs=2e-4)


def test_calibration_meets_its_budget():
    model, tokenizer, prompts = tiny_model("gpt2"), tiny_tokenizer(), ["ab", "cde", "f", "ghij"] * 8
    head, writing = ValueHead(model, random_head()), {"max_new_tokens": 12, "chat": False}
    beta = steerx.calibrate(model, tokenizer, head, prompts, 0.1, **writing)
    assert steerx.sweep(model, tokenizer, head, prompts, [beta], **writing)[-1].kl == pytest.approx(
        0.1, rel=0.3
    )


def test_joined_heads_equal_each_alone():
    model, ids = tiny_model("gpt2"), oracle.prompts(4, 4, 4)["input_ids"]
    rows = [ValueHead(model, random_head(0), 2.0), None, ValueHead(model, random_head(1, top_k=5), -1.0)]
    assert rows[0].join_key == rows[2].join_key != rows[0].with_trace([]).join_key
    with torch.no_grad():
        scores, states = model(ids).logits[:, -1], oracle.states(model, ids, steerx.Site("final_norm"))
    result = ValueHead.join(rows)(scores, states)
    assert result[1].equal(scores[1])
    for at in (0, 2):
        expected = head_oracle(model, rows[at].head, rows[at].beta)(ids[at], scores[at])
        torch.testing.assert_close(result[at], expected, atol=1e-4, rtol=1e-5)


def test_a_file_gives_the_same_head_on_the_same_model_only(tmp_path):
    model, head, inputs = (
        tiny_model("gpt2"),
        random_head(top_k=7, mask_non_candidates=True),
        oracle.prompts(4),
    )
    ValueHead(model, head).with_strength(2.5).save(tmp_path)
    output = steerx.generate(model, **inputs, control=steerx.load(tmp_path, model), **SCORES)
    oracle.check_generation(model, inputs, output, head_oracle(model, head, 2.5))
    assert describe(tmp_path)["kind"] == "head"
    with pytest.raises(ValueError, match="weights differ"):
        steerx.load(tmp_path, tiny_model("gpt2", seed=1))
    with pytest.raises(ValueError, match="unembedding of shape"):
        steerx.load(tmp_path, tiny_model("gpt2", vocab_size=300), allow_transfer=True)


def test_a_version_1_file_opens():
    model, inputs = tiny_model("gpt2"), oracle.prompts(4)
    control = steerx.load(Path(__file__).with_name("version_1.safetensors"), model)
    assert control.report.teacher == "SASA" and control.report.kept == 0.75
    output = steerx.generate(model, **inputs, control=control, **SCORES)
    oracle.check_generation(model, inputs, output, head_oracle(model, random_head(top_k=7), 2.5))


def test_the_last_head_takes_its_hook_with_it():
    model = tiny_model("gpt2")
    heads = [ValueHead(model, random_head(seed)) for seed in range(3)]
    assert len(model.transformer._forward_hooks) == 1
    del heads
    gc.collect()
    assert oracle.untouched(model)


@pytest.mark.parametrize(
    "damage",
    [{"rule": {"top_k": 0}}, {"rule": []}, {"strength": "much"}, {"identity": None}, {"report": {"kept": 1}}],
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    tensors, settings = storage.load(Path(__file__).with_name("version_1.safetensors"), "head", 1)
    storage.save(tmp_path / "head", "head", 1, tensors, {**settings, **damage})
    with pytest.raises(ValueError, match="cannot load a control"):
        steerx.load(tmp_path / "head", tiny_model("gpt2"))
