"""Chosen positions, on every loop, against a hook of the test's own that reads each text from scratch."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import steerx
from steerx.hooks.steering import Steering
from tests.helpers import oracle
from tests.helpers.models import EOS, VOCAB, tiny_model, tiny_tokenizer
from tests.helpers.oracle import Spy, prompts
from tests.vectors.helpers import check_calls, logits_of, random_vector, watcher

VECTOR = random_vector()
INPUTS = prompts(5, 3)
WAYS = [
    {},
    {"use_cache": False},
    {"cache_implementation": "static"},
    {"prefill_chunk_size": 2},
    {"num_beams": 2},
]


def check(model, spy, chosen, *shifts, log=False):
    """``chosen(ids, prompt_length)`` gives the edited positions of one unpadded text."""
    assert spy.calls
    for rows, _, result in spy.calls:
        for index, row in enumerate(rows):
            mask = INPUTS["attention_mask"][index * 2 // len(rows)]
            texts = []

            def add(module, args, states, mask=mask, texts=texts):
                for text, each in zip(texts[-1], states, strict=True):
                    each[chosen(text, int(mask.sum()))] += VECTOR.directions[0]

            with (
                model.model.embed_tokens.register_forward_pre_hook(
                    lambda _, args, t=texts: t.append(args[0])
                ),
                model.model.layers[0].register_forward_hook(add),
            ):
                first = [lambda _, scores: scores.log_softmax(dim=0)] if log else []
                expected = oracle.next_scores(model, oracle.unpadded(row, mask), *first, *shifts)
            assert_close(result[index], expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("options", WAYS, ids=" ".join)
@pytest.mark.parametrize("route", ["block", "control"])
def test_indices_count_from_the_texts_start_and_the_prompts_end(llama, probe, route, options):
    spy, indices = Spy(steerx.SASA(llama, probe, top_k=2)), [1, 6, -1]
    options = {**INPUTS, **options, "logits_processor": [spy], "max_new_tokens": 4}
    if route == "block":
        with VECTOR.apply(llama, positions=indices):
            llama.generate(**options)
    else:
        steerx.generate(llama, **options, control=VECTOR.with_options(positions=indices))

    def chosen(ids, prompt_length):
        return [at for at in range(len(ids)) if at in (1, 6, prompt_length - 1)]

    check(llama, spy, chosen, oracle.sasa(llama, probe, top_k=2), log="num_beams" in options)


def after_an_odd_count(ids):
    return ((ids % 2 == 1) & (ids != EOS)).cumsum(dim=-1) % 2 == 1


class ByText(steerx.Control):
    strength = 1.0

    def attach(self, call, strength):
        VECTOR.attach(call, strength)
        call.steerings[-1] = replace(call.steerings[-1], where=after_an_odd_count)


@pytest.mark.parametrize("options", WAYS, ids=" ".join)
def test_positions_that_the_text_chooses(llama, probe, options):
    spy = Spy(steerx.SASA(llama, probe, top_k=2))
    steerx.generate(llama, **INPUTS, **options, logits_processor=[spy], control=ByText(), max_new_tokens=3)
    sasa = oracle.sasa(llama, probe, top_k=2)
    check(llama, spy, lambda ids, _: after_an_odd_count(ids), sasa, log="num_beams" in options)


def test_the_text_cannot_choose_among_embeddings(llama):
    with pytest.raises(ValueError, match="needs all of the text as input_ids"):
        steerx.generate(llama, inputs_embeds=torch.ones(1, 3, 32), control=ByText(), max_new_tokens=2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"positions": "prompt"}, [0, 1, 2]),
        ({"positions": "response"}, [2, 3, 4]),
        ({"positions": [4, -2]}, [1, 4]),
        ({"positions": "response", "where": lambda ids: ids % 2 == 0}, [2, 4]),
    ],
)
def test_a_steering_tells_its_positions_without_a_forward(options, expected):
    steering = Steering((), torch.ones(()), **options)
    assert [last for last in range(5) if steering.acts_at(list(range(last + 1)), 3)] == expected


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}], ids=" ".join)
def test_a_generate_that_was_looked_up_before_the_block(llama, options):
    generate, spy = llama.generate, watcher()
    with VECTOR.apply(llama, [1.0, -2.0], positions="response"):
        generate(**prompts(7, 2), max_new_tokens=1, **options)
        generate(**INPUTS, logits_processor=[spy], max_new_tokens=3, **options)
        with pytest.raises(ValueError, match="looked up before the with block"):
            generate(**INPUTS, prefill_chunk_size=2, max_new_tokens=1)
    check_calls(llama, VECTOR, [1.0, -2.0], "response", INPUTS, spy, log="num_beams" in options)


@pytest.mark.parametrize("positions", ["prompt", "response"])
def test_a_model_whose_first_layers_leave_the_cache_empty(positions):
    model, seen = tiny_model("recurrent_gemma", num_hidden_layers=3, lru_width=32), []
    edit = steerx.vectors.Edit(1, lambda states, _: seen.append(states.shape[1]) or states)
    with steerx.vectors.apply_edits(model, [edit], positions=positions):
        model.generate(**prompts(5), max_new_tokens=4, min_new_tokens=4)
    assert seen == ([5] if positions == "prompt" else [5, 1, 1, 1])


_LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
_EXPERTS = {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2, "expert_ffn_hidden_size": 16}
UNUSUAL = {
    "modernbert-decoder": {"cls_token_id": 1, "sep_token_id": 2},
    "longcat_flash": {
        "num_hidden_layers": 4,
        "num_key_value_heads": 4,
        "ffn_hidden_size": 48,
        **_LATENT,
        **_EXPERTS,
    },
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 0,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0] * 2,
    },
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "head_dim": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 8,
        "o_groups": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
}


@pytest.mark.filterwarnings("ignore:.*cannot use a cache")
@pytest.mark.parametrize("name", UNUSUAL)
def test_default_fits_and_vectors_on_unusual_stacks(name):
    model, texts = (
        tiny_model(name, **UNUSUAL[name]),
        (["A fine day.", "Good soup."], ["A foul day.", "Cold soup."]),
    )
    tokenizer, inputs = tiny_tokenizer(), prompts(4, 4)
    vector, probe = (kind.fit(model, tokenizer, *texts) for kind in (steerx.SteeringVector, steerx.Probe))
    ((block, direction),) = vector.directions.items()
    assert len(vector.top_tokens(model, tokenizer)[block]) == 10

    def states(steering):
        with steering:
            site = steerx.Site("block_output", block)
            return steerx.hf.states.read_states(model, inputs["input_ids"], inputs["attention_mask"], site)

    moved = states(vector.apply(model, [2.0, 0.0], positions="response")) - states(nullcontext())
    expected = torch.zeros_like(moved)
    expected[0, -1] = 2 * direction
    assert_close(moved, expected, atol=1e-4, rtol=0)

    sasa, options = steerx.SASA(model, probe, top_k=2), {**inputs, "max_new_tokens": 2}
    with vector.apply(model, 1.0):
        expected = model.generate(**options, logits_processor=[sasa], use_cache=False)
    assert torch.equal(steerx.generate(model, **options, control=[vector.with_strength(1.0), sasa]), expected)
    assert logits_of(model, inputs).isfinite().all() and oracle.untouched(model)
