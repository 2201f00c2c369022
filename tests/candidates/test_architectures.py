"""Every architecture against the oracle, and models that steerx has never seen."""

import re
from pathlib import Path

import pytest
import torch
from transformers import LlamaForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import steerx
from steerx.candidates.shared_kv import Packed
from steerx.hf.structure import Site
from tests.helpers import oracle
from tests.helpers.models import NAMES, VOCAB, WINDOW, longrope, tiny_model
from tests.helpers.oracle import check_generation, prompts, random_probe

COPIED = {"bloom", "mamba", "jamba"}


@pytest.mark.parametrize("name", NAMES)
def test_scores_equal_the_oracle_far_past_the_window(name, run, probe):
    model, inputs = tiny_model(name), prompts(WINDOW + 3, 1, 3)
    output = run(model, [steerx.SASA(model, probe, top_k=5)], **inputs, max_new_tokens=2 * WINDOW)
    check_generation(model, inputs, output, oracle.sasa(model, probe, top_k=5))
    assert oracle.untouched(model)


@pytest.mark.parametrize("name", NAMES)
def test_calls_by_hand_equal_the_oracle(name, probe):
    model, text = tiny_model(name), prompts(WINDOW + 3)["input_ids"]
    sasa, expected = steerx.SASA(model, probe, top_k=5), oracle.sasa(model, probe, top_k=5)
    for length in range(1, text.shape[1]):
        scores = oracle.next_scores(model, text[0, :length])
        steered = sasa(text[:, :length], scores[None])[0]
        torch.testing.assert_close(steered, expected(text[0, :length], scores), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_routes(name):
    assert steerx.route(tiny_model(name)) == ("copied" if name in COPIED else "shared")


def test_the_published_table_of_routes_is_the_measured_one():
    page = (Path(__file__).parents[2] / "docs/internals/generation.md").read_text()
    for route, row in re.findall(r'^\| `"(shared|copied)"` \|.*\|(.*)\|$', page, re.MULTILINE):
        for name in re.findall(r"`(\w+)`", row):
            assert steerx.route(tiny_model(name)) == route, name


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2_eager", "gpt2_eager"])
def test_the_prefix_is_never_copied_for_a_candidate(name, run, probe, monkeypatch):
    model = tiny_model(name)
    sasa = steerx.SASA(model, probe)
    monkeypatch.setattr(Packed, "unpacked", lambda self: pytest.fail("the prefix was copied"))
    assert len(run(model, [sasa], **prompts(6, 3)).scores) == 6


@pytest.mark.parametrize("site", [Site("block_input", 1), Site("block_output", 0), Site("final_norm")])
def test_every_kind_of_site(site, run):
    model, probe, inputs = tiny_model("gpt2"), random_probe(site=site, normalize="center"), prompts(4, 2)
    output = run(model, [steerx.SASA(model, probe, beta=2.0)], **inputs)
    check_generation(model, inputs, output, oracle.sasa(model, probe, beta=2.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes(dtype, run, probe):
    model, trace, inputs = tiny_model("llama").to(dtype), [], prompts(6)
    run(model, [steerx.SASA(model, probe, trace=trace)], **inputs, max_new_tokens=1)
    texts = torch.cat([inputs["input_ids"].expand(20, -1), trace[0].candidate_ids.T], dim=1)
    expected = oracle.states(model, texts, probe.site).float() @ probe.weight + probe.bias
    assert steerx.route(model) == "shared"
    assert (trace[0].values[0] - expected).norm() < 0.05 * expected.norm()


def test_candidates_see_an_image(run, probe):
    model, image_token = tiny_model("gemma3_multimodal"), VOCAB - 3
    model.config.image_token_index = model.config.image_token_id = image_token
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    inputs = {
        "input_ids": torch.tensor([[5, *[image_token] * 4, 6]]),
        "pixel_values": torch.randn(1, 3, 8, 8),
    }
    banned = [image_token]
    spy = oracle.Spy(steerx.SASA(model, probe, top_k=4))
    run(model, [spy], **inputs, suppress_tokens=banned, max_new_tokens=3)
    expected = oracle.sasa(model, probe, top_k=4, pixel_values=inputs["pixel_values"])
    for ids, scores, steered in spy.calls:
        torch.testing.assert_close(steered[0], expected(ids[0], scores[0]), atol=1e-4, rtol=1e-5)
    with pytest.raises(ValueError, match="candidates cannot see"):
        run(model, [spy], **inputs, use_cache=False)


def test_a_change_of_rotary_scale_in_the_middle_of_a_text(run, probe):
    model = tiny_model("phi3", **longrope(12))
    spy = oracle.Spy(steerx.SASA(model, probe, top_k=4))
    run(model, [spy], **prompts(10), max_new_tokens=6)
    for ids, scores, steered in spy.calls:
        expected = oracle.sasa(model, probe, top_k=4)(ids[0], scores[0])
        torch.testing.assert_close(steered[0], expected, atol=1e-4, rtol=1e-5)


def test_unforeseen_attention_takes_copies(run, probe, monkeypatch):
    def distance_decay(module, query, key, value, mask, **kwargs):
        key, value = (t.repeat_interleave(2, dim=1) for t in (key, value))
        distance = torch.arange(key.shape[2])[-query.shape[2] :, None] - torch.arange(key.shape[2])
        scores = torch.einsum("bhqd,bhkd->bhqk", query, key) - distance
        return (scores.masked_fill(distance < 0, -torch.inf).softmax(-1) @ value).transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", distance_decay)
    model, inputs = tiny_model("llama"), prompts(5)
    assert steerx.route(model) == "copied"
    check_generation(
        model, inputs, run(model, [steerx.SASA(model, probe)], **inputs), oracle.sasa(model, probe)
    )


class RunningMean(torch.nn.Module):
    """A recurrence that keeps its state on the module, out of any cache's sight."""

    def forward(self, x):
        if x.shape[1] > 1:
            self.total = x.new_zeros(len(x), 1, x.shape[2])
        totals = self.total + x.cumsum(dim=1)
        self.total = totals[:, -1:]
        return totals / 4


def test_state_outside_the_cache_is_recomputed(run, probe):
    model, inputs = tiny_model("llama"), prompts(5)
    for block in model.model.layers:
        block.mlp = RunningMean()
    with pytest.warns(UserWarning, match="from scratch"):
        assert steerx.route(model) == "recomputed"
        output = run(model, [steerx.SASA(model, probe)], **inputs)
    check_generation(model, inputs, output, oracle.sasa(model, probe))


def test_a_model_that_ignores_position_ids(run, probe):
    class CountsForItself(LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            return {**super().prepare_inputs_for_generation(*args, **kwargs), "position_ids": None}

    model, inputs = CountsForItself(tiny_model("llama").config).eval(), prompts(5)
    check_generation(
        model, inputs, run(model, [steerx.SASA(model, probe)], **inputs), oracle.sasa(model, probe)
    )


def test_encoder_decoders_and_prompt_tuning_are_refused(llama, probe):
    import peft
    from transformers import T5Config, T5ForConditionalGeneration

    with pytest.raises(ValueError, match="encoder-decoder"):
        steerx.SASA(
            T5ForConditionalGeneration(T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=8)), probe
        )
    tuned = peft.get_peft_model(llama, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="prompt and prefix tuning"):
        steerx.SASA(tuned, probe)
