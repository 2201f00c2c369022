"""optimize=True gives the oracle's scores on a CPU, whatever the model does or becomes."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import steerx
from steerx.hf import linears
from tests.helpers import oracle
from tests.helpers.models import NAMES, tiny_model
from tests.helpers.oracle import check_generation, prompts, random_probe

STEPS = 8


def generate(model, inputs, optimize=True):
    options = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": STEPS}
    sasa = steerx.SASA(model, random_probe(), top_k=4)
    return steerx.generate(model, **inputs, **options, logits_processor=[sasa], optimize=optimize)


def check(model, *lengths):
    inputs = prompts(*lengths or (3,))
    check_generation(model, inputs, generate(model, inputs), oracle.sasa(model, random_probe(), top_k=4))


@pytest.mark.parametrize("name", NAMES)
def test_every_architecture_padded_or_not_and_at_other_lengths(name):
    model = tiny_model(name)
    for lengths in ([2], [5, 2], [9], [1, 7]):
        check(model, *lengths)
    assert oracle.untouched(model)


def test_it_has_the_same_bits_in_half_precision_and_any_mode(llama):
    model = llama.bfloat16()
    expected = generate(model, prompts(4, 2), optimize=False).scores
    with torch.inference_mode():
        first = generate(model, prompts(4, 2)).scores
    torch.testing.assert_close([first, generate(model, prompts(4, 2)).scores], [expected] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["gpt2", "llama", "peft"])
def test_it_is_never_stale(name):
    model = tiny_model(name)
    check(model)
    check(model)
    for weight in model.parameters():
        weight.data.mul_(0.9)
    check(model)
    for weight in model.parameters():
        weight.data = weight.data.flip(0)
    check(model)
    if name == "peft":
        with model.disable_adapter():
            check(model)


def test_hooks_added_later_are_not_skipped(llama):
    check(llama)
    with llama.model.layers[0].mlp.register_forward_hook(lambda module, args, output: -output):
        check(llama)
    with steerx.SteeringVector({0: random_probe(2).weight}).apply(llama, 5.0):
        check(llama)
    check(llama)


def counts_the_cache(states, cache):
    return states * (1 + (cache is not None and cache.get_seq_length(0) + states.shape[1] > 7))


def reads_data(states, cache):
    return states * (2 if states[:, -1, 0].sum() > 0 else 1)


def lists_data(states, cache):
    return states * (2 if states[0, -1].tolist()[0] > 0 else 1)


@pytest.mark.parametrize("quirk", [counts_the_cache, reads_data, lists_data])
def test_a_block_whose_python_decides(quirk):
    model = tiny_model("llama")
    kind = type(model.model.layers[0].self_attn)

    class Quirky(kind):
        def forward(self, hidden_states, **kwargs):
            cache = kwargs.get("cache", kwargs.get("past_key_values"))
            return super().forward(hidden_states + 0 * quirk(hidden_states, cache), **kwargs)

    for block in model.model.layers:
        block.self_attn.__class__ = Quirky
    check(model)
    assert steerx.route(model) == "shared"


def test_a_block_with_a_kernel_of_its_own(llama):
    class Foreign(torch.nn.Module):
        def forward(self, x):
            result = torch.zeros_like(x)
            ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
            return result

    llama.model.layers[0].mlp.act_fn = Foreign()
    check(llama)


def test_threads_do_not_share_buffers(llama):
    def work(seed):
        return generate(llama, prompts(4, seed=seed)).sequences.tolist()

    expected = list(map(work, range(6)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(6))) == expected


def test_copies_of_weights_go_with_their_model():
    model = tiny_model("gpt2")
    check(model)
    kept = weakref.ref(linears._packed[model.transformer.h[0].mlp.c_fc])
    del model
    gc.collect()
    assert kept() is None
