"""SASA under everything that generate and its users do to a processor."""

import copy
import gc
import inspect
import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, LlamaForCausalLM, StaticCache

import steerx
from steerx.hf.structure import Site
from tests.helpers import oracle
from tests.helpers.models import EOS, VOCAB, tiny_model
from tests.helpers.oracle import Forwards, Spy, check_calls, check_generation, prompts, random_probe

CACHE = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"


def test_reuse_equals_a_fresh_processor(llama, probe, run):
    sasa, first = steerx.SASA(llama, probe), prompts(5)
    own = run(llama, [sasa], **first).sequences
    again = {"input_ids": own, "attention_mask": torch.ones_like(own)}
    for inputs in (prompts(5, seed=1), prompts(3, 5, 2), again, first):
        check_generation(llama, inputs, run(llama, [sasa], **inputs), oracle.sasa(llama, probe))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_padding_an_inner_eos_and_an_early_end(name, probe, run):
    model, inputs = tiny_model(name), prompts(6, 2, 4)
    inputs["input_ids"][0, 2] = inputs["input_ids"][2, 2] = EOS

    def end_row_one(input_ids, scores):
        if input_ids.shape[1] == 8:
            scores[1, EOS] = 100
        return scores

    output = run(model, [spy := Spy(steerx.SASA(model, probe)), end_row_one], **inputs)
    assert output.sequences[1, 8:].tolist() == [EOS] * 4
    check_calls(spy, oracle.sasa(model, probe), inputs["attention_mask"])


@pytest.mark.parametrize("name", ["llama", "mistral", "jamba"])
def test_beams(name, probe, run):
    model, inputs = tiny_model(name), prompts(5, 3)
    run(model, [spy := Spy(steerx.SASA(model, probe, 3.0, 5))], **inputs, num_beams=3)
    steps = [ids for ids, _, _ in spy.calls]
    assert any(not torch.equal(now[:, :-1], last) for last, now in itertools.pairwise(steps))
    check_calls(spy, oracle.sasa(model, probe, 3.0, 5), inputs["attention_mask"])


def test_several_return_sequences(llama, probe, run):
    torch.manual_seed(0)
    inputs, options = prompts(5, 3), {"do_sample": True, "top_k": 0, "num_return_sequences": 4}
    output = run(llama, [spy := Spy(steerx.SASA(llama, probe, 2.0))], **inputs, **options)
    assert len(output.sequences.unique(dim=0)) == 8
    check_calls(spy, oracle.sasa(llama, probe, 2.0), inputs["attention_mask"])


@pytest.mark.parametrize("draft", ["assistant_model", "prompt_lookup_num_tokens"])
def test_speculation_gives_the_steered_text(llama, probe, draft):
    inputs = {"input_ids": torch.tensor([[1, 2, 3, 1, 2, 3, 1, 2]]), "max_new_tokens": 10}
    inputs["logits_processor"] = [steerx.SASA(llama, probe)]
    options = {draft: tiny_model("llama", seed=1) if draft == "assistant_model" else 3}
    expected = llama.generate(**inputs)
    assert torch.equal(llama.generate(**inputs, **options), expected)
    assert torch.equal(steerx.generate(llama, **inputs, **options), expected)


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}], ids=str)
@pytest.mark.parametrize("beams", [1, 2])
def test_without_a_cache_to_borrow(llama, probe, run, options, beams):
    inputs = prompts(5, 3)
    run(llama, [spy := Spy(steerx.SASA(llama, probe))], **inputs, **options, num_beams=beams)
    check_calls(spy, oracle.sasa(llama, probe), inputs["attention_mask"])


def test_a_cache_passed_in_and_a_cache_returned(llama, probe, run):
    inputs, sasa, cache = prompts(6, 5), steerx.SASA(llama, probe), DynamicCache(config=llama.config)
    first = run(llama, [sasa], **inputs, **{CACHE: cache})
    assert first[-1] is cache and cache.get_seq_length() == first.sequences.shape[1] - 1
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
    inputs = {"input_ids": first.sequences, "attention_mask": mask}
    check_generation(llama, inputs, run(llama, [sasa], **inputs, **{CACHE: cache}), oracle.sasa(llama, probe))


def test_inputs_embeds(llama, probe, run):
    inputs, sasa = prompts(5, 3), steerx.SASA(llama, probe)
    embedded = {"inputs_embeds": llama.model.embed_tokens(inputs["input_ids"]).detach()}
    output = run(llama, [sasa], **embedded, attention_mask=inputs["attention_mask"])
    torch.testing.assert_close(output.scores, run(llama, [sasa], **inputs).scores)
    with pytest.raises(ValueError, match="cannot see inputs_embeds"):
        run(llama, [sasa], **embedded, cache_implementation="static")


@pytest.mark.parametrize("name", ["llama", "mistral", "jamba"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_call_leaves_the_cache_unchanged(name, probe, fails):
    model = tiny_model(name)
    cache, sasa, compared = DynamicCache(config=model.config), steerx.SASA(model, probe), []

    def contents():
        leaves = torch.utils._pytree.tree_leaves([vars(layer) for layer in cache.layers])
        return [leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def fail(*_):
        raise KeyboardInterrupt

    def watched(input_ids, scores):
        before = contents()
        if fails:
            with oracle.blocks_of(model)[1].register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
                sasa(input_ids, scores)
        else:
            scores = sasa(input_ids, scores)
        compared.append(contents() == before)
        return scores

    output = model.generate(**prompts(6), logits_processor=[watched], **{CACHE: cache}, max_new_tokens=4)
    assert compared == [True] * 4 and oracle.untouched(model)
    if fails:
        assert torch.equal(output, model.generate(**prompts(6), max_new_tokens=4))


def test_all_but_three_tokens_banned(llama, probe, run):
    trace, allowed = [], [3, 70, EOS]  # EOS is a candidate like any other
    spy = Spy(steerx.SASA(llama, probe, trace=trace))
    run(llama, [spy], **(inputs := prompts(4)), prefix_allowed_tokens_fn=lambda *_: allowed)
    assert all(sorted(step.candidate_ids[0].tolist()) == allowed for step in trace)
    check_calls(spy, oracle.sasa(llama, probe), inputs["attention_mask"])


@pytest.mark.parametrize("chunk_size", [1, 7, None])
def test_chunks(llama, probe, run, chunk_size):
    inputs, sasa = prompts(4, 2), steerx.SASA(llama, probe, chunk_size=chunk_size)
    with Forwards(llama) as shapes:
        output = run(llama, [sasa], **inputs)
    assert max(rows for rows, _ in shapes) == 2 * (chunk_size or 20)
    check_generation(llama, inputs, output, oracle.sasa(llama, probe))


def test_every_token_as_a_candidate(llama, probe, run):
    inputs, sasa = prompts(3), steerx.SASA(llama, probe, top_k=None, max_candidates=None)
    check_generation(llama, inputs, run(llama, [sasa], **inputs), oracle.sasa(llama, probe, top_k=VOCAB))


def test_one_prefill_and_one_forward_a_token(llama, probe, run):
    sasa = steerx.SASA(llama, probe)
    with Forwards(llama) as shapes:
        run(llama, [sasa], **prompts(9, 4))
    assert shapes == [(2, 9)] + [(40, 1)] * 6


@pytest.mark.parametrize(("normalize", "rows"), [("softmax", 20), ("center", 28)])
def test_two_probes_both_act_and_share_the_forward(llama, run, normalize, rows):
    first, second = random_probe(1, normalize=normalize), random_probe(2, Site("block_output", 0))
    processors = [steerx.SASA(llama, first, 3.0), steerx.SASA(llama, second, 5.0, top_k=8)]
    with Forwards(llama) as shapes:
        output = run(llama, processors, **(inputs := prompts(5)))
    assert shapes == [(1, 5)] + [(rows, 1)] * 6
    check_generation(
        llama, inputs, output, oracle.sasa(llama, first, 3.0), oracle.sasa(llama, second, 5.0, 8)
    )


def test_a_processor_between_two_probes(llama, probe, run):
    def reverse(_, scores):
        return -scores

    inputs, shift = prompts(5, 2), oracle.sasa(llama, probe)
    output = run(llama, [steerx.SASA(llama, probe), reverse, steerx.SASA(llama, probe)], **inputs)
    check_generation(llama, inputs, output, shift, reverse, shift)


def test_candidates_see_a_steering_hook(llama, probe, run):
    sasa, inputs, vector = steerx.SASA(llama, probe), prompts(5, 2), random_probe(3).weight * 9
    plain = run(llama, [sasa], **inputs)
    with llama.model.layers[0].register_forward_hook(lambda _, args, output: output + vector):
        output = run(llama, [sasa], **inputs)
        check_generation(llama, inputs, output, oracle.sasa(llama, probe))
    assert not torch.equal(output.sequences, plain.sequences)


def test_another_models_probe_steers(llama, probe, run):
    side, inputs = tiny_model("gpt2"), prompts(5, 2)
    check_generation(
        llama, inputs, run(llama, [steerx.SASA(side, probe)], **inputs), oracle.sasa(side, probe)
    )


def test_classifier_free_guidance_calls_the_model_in_between(llama, probe, run):
    run(llama, [spy := Spy(steerx.SASA(llama, probe))], **(inputs := prompts(5)), guidance_scale=2.0)
    check_calls(spy, oracle.sasa(llama, probe), inputs["attention_mask"])


def test_a_wrapper_that_steers_one_row(llama, probe, run):
    spy, inputs = Spy(steerx.SASA(llama, probe)), prompts(5, 2)
    run(llama, [lambda ids, scores: torch.cat([scores[:1], spy(ids[1:], scores[1:])])], **inputs)
    check_calls(spy, oracle.sasa(llama, probe), inputs["attention_mask"][1:])


def test_threads_share_a_model_and_a_processor(llama, probe, run):
    sasa = steerx.SASA(llama, probe)
    jobs = [([sasa] if seed % 3 else [], prompts(4 + seed, 3, seed=seed)) for seed in range(6)]

    def work(job):
        return run(llama, job[0], **job[1], max_new_tokens=12).sequences.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, jobs)) == list(map(work, jobs))
    assert oracle.untouched(llama)


def test_the_model_can_be_copied_and_pickled_while_steered(llama, probe, run):
    copies = []

    def snapshot(_, scores):
        copies.extend([copy.deepcopy(llama), pickle.loads(pickle.dumps(llama))])
        return scores

    run(llama, [steerx.SASA(llama, probe), snapshot], **prompts(4), max_new_tokens=1)
    for clone in copies:
        assert oracle.untouched(clone)
        assert torch.equal(clone(**prompts(4)).logits, llama(**prompts(4)).logits)


def test_nothing_outlives_a_call(probe, run):
    model = tiny_model("llama")
    sasa = steerx.SASA(model, probe)
    cache = weakref.ref(run(model, [sasa], **prompts(4))[-1])
    sasa(torch.ones(1, 3, dtype=torch.long), torch.zeros(1, VOCAB))
    gc.collect()
    assert cache() is None
    alive = weakref.ref(model)
    del model, sasa
    gc.collect()
    assert alive() is None


def test_calls_by_hand_prefill_once_and_notice_new_weights(llama, probe):
    sasa, text = steerx.SASA(llama, probe), prompts(8)["input_ids"]
    scores = torch.randn(1, VOCAB)
    with Forwards(llama) as shapes:
        for length in (4, 5, 6):
            sasa(text[:, :length], scores)
    assert [tokens for _, tokens in shapes if tokens > 1] == [4]
    llama.load_state_dict(tiny_model("llama", seed=1).state_dict())
    expected = oracle.sasa(llama, probe)(text[0, :7], scores[0])
    torch.testing.assert_close(sasa(text[:, :7], scores)[0], expected, atol=1e-4, rtol=1e-5)


def test_padded_calls_by_hand(probe):
    model, inputs, scores = tiny_model("gpt2", pad_token_id=EOS + 1), prompts(5, 2), torch.randn(2, VOCAB)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    sasa, expected = steerx.SASA(model, probe), oracle.sasa(model, probe)(ids[1, 3:], scores[1])
    for steered in (sasa.steer(ids, scores, mask), sasa(ids.masked_fill(mask == 0, EOS + 1), scores)):
        torch.testing.assert_close(steered[1], expected, atol=1e-4, rtol=1e-5)


def test_ids_and_lengths_that_the_model_cannot_read(probe):
    sasa = steerx.SASA(tiny_model("gpt2", n_positions=16), probe)
    ids = torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(ValueError, match="all 16 positions"):
        sasa(ids.repeat(1, 4), torch.zeros(1, VOCAB))
    with pytest.raises(ValueError, match=f"ids below {VOCAB}"):
        sasa(ids * VOCAB, torch.zeros(1, VOCAB))
    with pytest.raises(ValueError, match="another vocabulary"):
        sasa(ids, torch.arange(VOCAB + 9.0)[None])


def test_a_compiled_model(llama, probe, run):
    inputs = prompts(4, 2)
    expected = run(llama, [steerx.SASA(llama, probe)], **inputs).scores
    wrapped = torch.compile(llama, backend="eager")
    torch.testing.assert_close(run(wrapped, [steerx.SASA(wrapped, probe)], **inputs).scores, expected)
    llama.forward = torch.compile(llama.forward, backend="eager")
    torch.testing.assert_close(run(llama, [steerx.SASA(llama, probe)], **inputs).scores, expected)


def test_an_offloaded_model(llama, probe, run):
    import accelerate

    inputs, offloaded = prompts(4, 2), accelerate.cpu_offload(tiny_model("llama"), torch.device("cpu"))
    output = run(offloaded, [steerx.SASA(offloaded, probe)], **inputs)
    check_generation(llama, inputs, output, oracle.sasa(llama, probe))


def test_inference_mode_and_autocast(llama, probe, run):
    inputs, sasa = prompts(4, 2), steerx.SASA(llama, probe)
    with torch.inference_mode():
        output = run(llama, [sasa], **inputs)
    check_generation(llama, inputs, output, oracle.sasa(llama, probe))
    with torch.autocast("cpu"):
        assert all(scores.isfinite().all() for scores in run(llama, [sasa], **inputs).scores)


@pytest.mark.parametrize("bos", [0, 1])
def test_padding_with_eos_needs_a_mask_by_hand(probe, bos):
    model, ids, scores = tiny_model("gpt2"), prompts(5, 2)["input_ids"], torch.randn(2, VOCAB)
    ids = torch.nn.functional.pad(ids, (bos, 0), value=EOS)
    with pytest.raises(ValueError, match="either padding or text"):
        steerx.SASA(model, probe)(ids, scores)
    steered = steerx.SASA(model, probe).steer(ids, scores, torch.arange(5 + bos) >= torch.tensor([[0], [3]]))
    for row, start in enumerate((0, 3)):
        expected = oracle.sasa(model, probe)(ids[row, start:], scores[row])
        torch.testing.assert_close(steered[row], expected, atol=1e-4, rtol=1e-5)


def test_a_model_in_training_mode_has_no_dropout_by_hand(probe):
    model, ids, scores = tiny_model("gpt2").train(), prompts(5)["input_ids"], torch.randn(1, VOCAB)
    steered = steerx.SASA(model, probe)(ids, scores)[0]
    assert all(module.training for module in model.modules())
    expected = oracle.sasa(model.eval(), probe)(ids[0], scores[0])
    torch.testing.assert_close(steered, expected, atol=1e-4, rtol=1e-5)


def test_what_a_cache_of_its_own_would_miss_is_refused(llama, probe, run):
    sasa, ids = steerx.SASA(llama, probe), prompts(6)["input_ids"]
    with pytest.raises(ValueError, match="cannot see position_ids"):
        run(llama, [sasa], input_ids=ids, position_ids=2 * torch.arange(6)[None], use_cache=False)
    cache = {CACHE: StaticCache(llama.config, 32)}
    with torch.no_grad():
        llama(ids[:, :4], **cache)
    with pytest.raises(ValueError, match="the cache that was passed in"):
        run(llama, [sasa], input_ids=ids[:, 4:], attention_mask=torch.ones_like(ids), **cache)


def test_the_default_beta_follows_the_normalisation(llama):
    centred = oracle.random_probe(normalize="center")
    assert steerx.SASA(llama, centred).beta == 6
    assert steerx.SASA(llama, centred, normalize="softmax").beta == 10
