"""The CUDA graph route."""

import gc
import warnings
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

import steerx
from steerx.decoding.graph import step as graph
from steerx.decoding.graph.capture import refusing_syncs
from tests.helpers import oracle
from tests.helpers.decoding import Recorder
from tests.helpers.graph import compare, device  # noqa: F401 (device is a fixture)
from tests.helpers.heads import random_head
from tests.helpers.models import EOS, tiny_model
from tests.helpers.oracle import prompts, random_probe
from tests.helpers.statistics import assert_sampled_from


def _additive_mask(**arguments):
    return (sdpa_mask(**{**arguments, "allow_is_causal_skip": False}).float() - 1) * 1e30


# Eager attention, whose own mask in transformers 5.17 takes a constant from the host, and so gets no graph.
AttentionInterface.register("products", eager_attention_forward)
AttentionMaskInterface.register("products", _additive_mask)


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "gemma3", "products", "granite", "peft"])
def test_greedy_tokens_with_outsiders(device, name):
    model = tiny_model("gemma2", attn_implementation=name) if name == "products" else tiny_model(name)
    model, trace = model.to(device), []
    steer = partial(steerx.SASA, model, random_probe(), -4.0, 2)  # pushes its own candidates down
    inputs, options = prompts(7, 2), {"max_new_tokens": 18, "repetition_penalty": 1.2}
    output = compare(model, inputs, logits_processor=[steer()], **options)
    model.generate(
        **{k: v.to(device) for k, v in inputs.items()}, logits_processor=[steer(trace=trace)], **options
    )
    assert any(output[0, step.prefix_length].item() not in step.candidate_ids[0] for step in trace)


def test_rows_that_finish_minimum_lengths_and_a_streamer(device, llama, probe):
    model, inputs = llama.to(device), prompts(4, 3, 2)
    options = {"logits_processor": [steerx.SASA(model, probe)], "max_new_tokens": 20}
    text = compare(model, inputs, **options)
    ends, streamer = [int(text[0, 5]), int(text[1, 8]), int(text[2, 10])], Recorder()
    output = compare(model, inputs, **options, eos_token_id=ends, streamer=streamer)
    assert output.shape[1] <= 11 and output[0, 6] == EOS
    assert streamer.events[1:] == [*output[:, 4:].T.tolist(), "end"]
    for minimum in (3, 6):
        compare(model, inputs, **options, eos_token_id=ends, min_new_tokens=minimum)
    assert graph.capture.call_count == 3


def test_no_processor_and_two_probes(device, llama):
    model = llama.to(device)
    compare(model, prompts(4, 2), max_new_tokens=8)
    processors = [steerx.SASA(model, random_probe(seed, normalize="center"), 3.0, 4) for seed in (1, 2)]
    compare(model, prompts(4, 2), max_new_tokens=8, logits_processor=processors)


def test_a_head_alone_and_after_a_probe(device, llama, probe):
    model = llama.to(device)
    head = steerx.ValueHead(model, random_head(), 2.0)
    for seed in (0, 1):
        compare(model, prompts(4, 2, seed=seed), max_new_tokens=8, logits_processor=[head])
    assert graph.capture.call_count == 1
    for processors in ([head.with_strength(-1)], [steerx.SASA(model, probe, 3.0, 2), head]):
        compare(model, prompts(4, 2), max_new_tokens=8, logits_processor=processors)


def test_it_is_reused_and_never_stale(device, probe):
    model = tiny_model("peft").to(device)
    sasa = steerx.SASA(model, probe)
    options = {"logits_processor": [sasa], "max_new_tokens": 6}
    with torch.inference_mode():
        compare(model, prompts(4), **options)
    compare(model, prompts(9, seed=1), **options)
    for weight in model.parameters():
        weight.data.mul_(1.5)
    compare(model, prompts(4), **options)
    assert graph.capture.call_count == 1

    with model.disable_adapter():
        compare(model, prompts(4), **options)
    compare(model, prompts(4), **options)
    sasa.beta = -3.0
    compare(model, prompts(4), **options)
    model.lm_head.weight.data = -model.lm_head.weight.data
    compare(model, prompts(4), **options)
    assert graph.capture.call_count == 5 and oracle.untouched(model)


def test_sampling_has_the_oracles_distribution(device, llama, probe):
    llama.generation_config.eos_token_id = None
    shift, text = oracle.sasa(llama, probe, 1.0, 2), torch.tensor([9, 8, 7])

    def distribution(*tokens):
        best = oracle.next_scores(
            llama, torch.cat([text, torch.tensor(tokens, dtype=torch.long)]), shift
        ).topk(4)
        return zip(best.indices.tolist(), best.values.softmax(dim=0).tolist(), strict=True)

    expected = {(a, b): p * q for a, p in distribution() for b, q in distribution(a)}
    torch.manual_seed(0)
    options = {
        "do_sample": True,
        "top_k": 4,
        "num_return_sequences": 1500,
        "max_new_tokens": 2,
        "optimize": True,
    }
    sasa = steerx.SASA(llama.to(device), probe, 1.0, 2)
    assert_sampled_from(
        steerx.generate(llama, text[None].to(device), logits_processor=[sasa], **options)[:, 3:], expected
    )
    assert graph.capture.call_count == 1


@pytest.mark.parametrize("obstacle", ["hook", "processor", "trace", "recurrent"])
def test_what_needs_python_takes_the_eager_loop(device, probe, obstacle):
    model = tiny_model("jamba" if obstacle == "recurrent" else "llama").to(device)
    processors = [steerx.SASA(model, probe, trace=[] if obstacle == "trace" else None)]
    if obstacle == "hook":
        model.model.layers[0].register_forward_hook(lambda *_: None)
    if obstacle == "processor":
        processors.append(lambda _, scores: scores)
    inputs = {
        "input_ids": prompts(4)["input_ids"].to(device),
        "logits_processor": processors,
        "max_new_tokens": 4,
    }
    assert torch.equal(steerx.generate(model, **inputs, optimize=True), model.generate(**inputs))
    assert graph.capture.call_count == 0


@pytest.mark.parametrize(
    "needs_host",
    [
        lambda x: x if x.isfinite().all() else -x,
        lambda x: x + torch.tensor([0.0], device=x.device),
        lambda x: x + 0 * x[x > 0].sum(),
    ],
    ids=["a branch", "a constant", "a mask"],
)
def test_a_forward_that_needs_the_host_takes_the_eager_loop(device, llama, needs_host):
    class Activation(torch.nn.SiLU):
        def forward(self, x):
            return super().forward(needs_host(x))

    llama.to(device).model.layers[0].mlp.act_fn = Activation()
    inputs = {
        "input_ids": prompts(4)["input_ids"].to(device),
        "max_new_tokens": 4,
        "do_sample": True,
        "top_k": 1,
    }
    with pytest.warns(UserWarning, match="no CUDA graph"):
        output = steerx.generate(llama, **inputs, optimize=True)
    assert torch.equal(output, llama.generate(**inputs))


def falls_back(model, words, **options):
    inputs = {"input_ids": prompts(4)["input_ids"].to(model.device), "max_new_tokens": 4, **options}
    with pytest.warns(UserWarning, match=f"no CUDA graph.*{words}") as caught:
        for _ in range(2):
            assert torch.equal(steerx.generate(model, **inputs, optimize=True), model.generate(**inputs))
    assert len(caught) == 1


def test_a_replay_that_differs_from_the_eager_step_is_not_used(device, llama, probe):
    model, capture = llama.to(device), graph.capture._mock_wraps

    def with_a_stale_weight(step, where):
        norm = model.model.norm
        weight, norm.weight = (
            norm.weight,
            torch.nn.Parameter(norm.weight * torch.linspace(0, 2, 32).to(device)),
        )
        replay, stale, norm.weight = capture(step, where), norm.weight, weight
        return lambda kept=stale: replay()

    graph.capture.side_effect = with_a_stale_weight
    falls_back(model, "differ", logits_processor=[steerx.SASA(model, probe)])


def test_no_memory_for_the_buffers(device, llama, monkeypatch):
    monkeypatch.setattr(graph, "StaticState", mock.Mock(side_effect=torch.OutOfMemoryError("out of memory")))
    falls_back(llama.to(device), "out of memory")


def test_experts_are_not_copied_for_each_candidate(device, probe):
    model = tiny_model("mixtral", experts_implementation="batched_mm").to(device)
    compare(model, prompts(4), max_new_tokens=3)
    falls_back(model, "experts", logits_processor=[steerx.SASA(model, probe)])


def test_a_sync_that_only_cuda_sees_is_refused(monkeypatch):
    modes = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with refusing_syncs():
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=1)
    with pytest.raises(RuntimeError, match="needs the host"), refusing_syncs():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    assert modes == ["warn", 0] * 2


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_reports_a_sync_in_those_words():
    with pytest.raises(RuntimeError, match="needs the host"), refusing_syncs():
        torch.ones(1, device="cuda").item()


def test_a_token_outside_the_candidates_costs_no_second_replay(device, llama, probe):
    model, ids = llama.to(device), prompts(*[4] * 16)["input_ids"].to(device)
    options = {"control": steerx.SASA(model, probe, 1.0, 5), "do_sample": True, "top_k": 0, "optimize": True}
    options |= {"max_new_tokens": 12, "min_new_tokens": 12, "seed": 0}
    steerx.generate(model, ids, **options)
    kept = graph._graphs[model]
    kept.replay = mock.Mock(wraps=kept.replay)
    output = steerx.generate(model, ids, **options)
    likeliest = model(output).logits[:, 3:-1].topk(5).indices
    assert (likeliest != output[:, 4:, None]).all(dim=2).any(dim=0).all()  # every step had an outsider
    assert kept.replay.call_count == 12


def test_warming_up_stays_within_the_models_positions(device):
    model, inputs = tiny_model("gpt2", n_positions=16).to(device), prompts(15)["input_ids"].to(device)
    output = steerx.generate(model, inputs, max_new_tokens=1, optimize=True)
    assert torch.equal(output, model.generate(inputs, max_new_tokens=1))


def test_nan_is_an_error(device, llama, probe):
    sasa = steerx.SASA(llama.to(device), probe)
    llama.lm_head.weight.data[5] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        compare(llama, prompts(4), logits_processor=[sasa], max_new_tokens=3)


def test_a_graph_goes_with_its_model(device):
    model = tiny_model("llama").to(device)
    compare(model, prompts(4), max_new_tokens=2)
    kept = weakref.ref(graph._graphs[model])
    graph.capture.reset_mock()
    del model
    gc.collect()
    assert kept() is None
