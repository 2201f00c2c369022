"""What applying a vector does to a model, and leaves behind."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from steerx import SteeringVector
from steerx.hf.identity import identify
from steerx.vectors import Edit, apply_edits
from tests.helpers import oracle
from tests.helpers.models import WIDTH, tiny_model
from tests.helpers.oracle import prompts
from tests.vectors.helpers import by_hand, logits_of, random_vector

VECTOR = random_vector(blocks=[0, 1])
INPUTS = prompts(4, 4)


def expected_logits(model, *settings, inputs=INPUTS, vector=VECTOR):
    with by_hand(model, vector, *settings):
        return logits_of(model, inputs)


@torch.no_grad()
def first_states(model):
    return model(**INPUTS, output_hidden_states=True).hidden_states[1]


@pytest.mark.parametrize("positions", ["all", "response"])
def test_the_model_is_unchanged_inside_and_clean_after_an_exception(llama, positions):
    types, weights = [type(module) for module in llama.modules()], copy.deepcopy(llama.state_dict())
    plain, block = logits_of(llama, INPUTS), VECTOR.apply(llama, positions=positions)
    assert oracle.untouched(llama)
    with pytest.raises(KeyError), block:
        assert not torch.allclose(logits_of(llama, INPUTS), plain)
        assert types == [type(module) for module in llama.modules()]
        assert_close(llama.state_dict(), weights, atol=0, rtol=0)
        raise KeyError
    assert oracle.untouched(llama) and torch.equal(logits_of(llama, INPUTS), plain)


def test_a_block_can_be_reused_and_forgetting_it_is_not_silent(llama):
    block, expected = VECTOR.apply(llama), expected_logits(llama, 1.0)
    for _ in range(2):
        with block:
            assert_close(logits_of(llama, INPUTS), expected)
    with pytest.warns(UserWarning, match="only inside a with block"):
        VECTOR.apply(llama)
    assert oracle.untouched(llama)


def test_copies_made_inside_the_block_are_not_steered(llama):
    plain, file = logits_of(llama, INPUTS), io.BytesIO()
    with VECTOR.apply(llama, positions="response"):
        twin = copy.deepcopy(llama)
        torch.save(llama, file)
    for model in (twin, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(logits_of(model, INPUTS), plain)


def test_the_vision_tower_is_left_alone():
    model = tiny_model("gemma3_multimodal")
    with VECTOR.apply(model, positions="response"):
        hooked = [name for name, module in model.named_modules() if module._forward_hooks]
    assert len(hooked) == 2 and all("language_model" in name for name in hooked)


def test_a_block_that_returns_a_tuple_keeps_its_other_outputs():
    model = tiny_model("bloom")
    with torch.no_grad(), VECTOR.apply(model, 2.0):
        output = model(**INPUTS, output_attentions=True)
    assert_close(output.logits, expected_logits(model, 2.0))
    assert output.attentions[0].shape == (2, 4, 4, 4)


def test_hidden_states_show_the_edit_whichever_hook_came_first(llama):
    plain = first_states(llama)  # transformers installs its own hooks here, and keeps them
    with VECTOR.apply(llama, 2.0):
        assert_close(first_states(llama), plain + 2 * VECTOR.directions[0])


def test_strength_zero_changes_nothing_and_the_default_is_the_vectors_own(llama):
    with VECTOR.apply(llama, 0):
        unsteered = logits_of(llama, INPUTS)
    assert torch.equal(unsteered, logits_of(llama, INPUTS))
    with SteeringVector(VECTOR.directions, strength=3).apply(llama):
        steered = logits_of(llama, INPUTS)
    assert_close(steered, expected_logits(llama, 3.0))


@pytest.mark.parametrize("length", [1, 4])
def test_response_only_changes_the_first_token_and_nothing_before(llama, length):
    inputs = prompts(length)
    with VECTOR.apply(llama, 5.0, positions="response"):
        steered, first = logits_of(llama, inputs), llama.generate(**inputs, max_new_tokens=1)[0, -1]
    plain = logits_of(llama, inputs)
    assert torch.equal(steered[:, :-1], plain[:, :-1])
    assert first == steered[0, -1].argmax() != plain[0, -1].argmax()


@pytest.mark.parametrize("positions", ["prompt", "response"])
def test_plain_forwards(llama, positions):
    text = INPUTS["input_ids"]
    expected = {length: expected_logits(llama, 1.0, positions, length) for length in (2, 3)}
    for given in (2, [2, 3], torch.tensor([3, 2])):
        with VECTOR.apply(llama, positions=positions, prompt_length=given):
            steered = logits_of(llama, INPUTS)
        for row, length in enumerate(torch.as_tensor(given).expand(2).tolist()):
            assert_close(steered[row], expected[length][row])

    with torch.no_grad(), VECTOR.apply(llama, positions=positions):
        right_padded = llama(text, attention_mask=torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0]])).logits
        output = llama(text[:, :2], use_cache=True)
        name = list(output)[-1]  # the cache
        continued = llama(text[:, 2:], **{name: output[name]}).logits
    assert_close(right_padded[0, :2], expected[2][0, :2])
    assert_close(right_padded[1, :3], expected[3][1, :3])
    assert_close(torch.cat([output.logits, continued], dim=1), expected[2])


def test_projecting_out_ignores_length_and_sign(llama):
    plain, unit = first_states(llama), torch.nn.functional.normalize(VECTOR.directions[0], dim=0)
    part = (plain @ unit)[..., None] * unit
    for vector in (VECTOR, -1e-20 * VECTOR, SteeringVector(VECTOR.directions, strength=40)):
        with vector.apply(llama, mode="project_out"):
            assert_close(first_states(llama), plain - part)
    with VECTOR.apply(llama, [0.25, 0], mode="project_out"):
        assert_close(first_states(llama), torch.stack([plain[0] - part[0] / 4, plain[1]]))
    with (0 * VECTOR).apply(llama, mode="project_out"):
        assert torch.equal(first_states(llama), plain)


def test_nested_blocks_act_from_the_outside_in(llama):
    direction, plain = VECTOR.directions[0], first_states(llama)
    with VECTOR.apply(llama, mode="project_out"), VECTOR.apply(llama, 2.0):
        assert_close(first_states(llama) @ direction, (2 * direction @ direction).expand(2, 4))
    with VECTOR.apply(llama, 2.0):
        with VECTOR.apply(llama, mode="project_out"):
            assert (first_states(llama) @ direction).abs().max() < 1e-4
        assert_close(first_states(llama), plain + 2 * direction)


def test_any_edit_takes_the_same_options(llama):
    plain, limit = first_states(llama), torch.full((WIDTH,), 0.1)
    edit = Edit(0, lambda states, strength, limit: states.minimum(strength * limit), (limit,))
    with apply_edits(llama, [edit], [1.0, -1.0], positions="response", prompt_length=3):
        edited = first_states(llama)
    assert torch.equal(edited[:, :2], plain[:, :2])
    assert torch.equal(edited[:, 2:], plain[:, 2:].minimum(torch.tensor([0.1, -0.1])[:, None, None]))


def test_gradients_pass_through(llama):
    gradients = []
    for steering in (VECTOR.apply(llama, positions="response"), by_hand(llama, VECTOR, 1.0, "response", 4)):
        with steering:
            gradients += torch.autograd.grad(llama(**INPUTS).logits.sum(), llama.model.embed_tokens.weight)
    assert_close(*gradients)


@pytest.mark.parametrize("mode", ["add", "project_out"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_dtype_follows_the_activation(llama, dtype, mode):
    plain, direction = first_states(llama.to(dtype)).double(), VECTOR.directions[0].double()
    scale = 1 if mode == "add" else -(plain @ direction)[..., None] / (direction @ direction)
    with VECTOR.apply(llama, [1, 1], mode=mode):
        assert_close(first_states(llama), (plain + scale * direction).to(dtype), atol=1e-5, rtol=2**-7)


def test_an_offloaded_model(llama):
    import accelerate

    vector = SteeringVector(VECTOR.directions, identify(llama))
    expected = expected_logits(llama, 2.0, "response", 4)
    accelerate.cpu_offload(llama, torch.device("cpu"))
    assert llama.model.layers[0].mlp.up_proj.weight.is_meta
    with vector.apply(llama, [2, 2], positions="response"):
        assert_close(logits_of(llama, INPUTS), expected)


def test_a_quantised_model(llama):
    class Int8Linear(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.scale = weight.abs().max().item() / 127
            self.weight = torch.nn.Parameter((weight / self.scale).round().to(torch.int8), False)

        def forward(self, x):
            return x @ self.weight.T.to(x.dtype) * self.scale

    vector = SteeringVector(VECTOR.directions, identify(llama))
    for block in llama.model.layers:  # the block's first weight, whose dtype is no guide to the states'
        block.self_attn.q_proj = Int8Linear(block.self_attn.q_proj.weight)
    expected = expected_logits(llama, 2.0)
    with vector.apply(llama, 2.0):
        assert_close(logits_of(llama, INPUTS), expected)


@pytest.mark.parametrize("given", ["wrapper", "inner model"])
def test_under_torch_compile(llama, given):
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    compiled, inputs = torch.compile(llama, backend=backend), {**INPUTS, "use_cache": False}
    plain = logits_of(compiled, inputs)
    for strength in (2.0, -1.0):
        expected = expected_logits(llama, strength, "response", 4)
        with VECTOR.apply(compiled if given == "wrapper" else llama, strength, positions="response"):
            assert_close(logits_of(compiled, inputs), expected)
    runs.clear()
    assert torch.equal(logits_of(compiled, inputs), plain) and runs  # and it is compiled again
    assert_close(plain, logits_of(llama, inputs))


def test_every_thread_is_steered_unless_this_thread_is_set(llama):
    plain, expected = logits_of(llama, INPUTS), expected_logits(llama, 1.0)
    with ThreadPoolExecutor(1) as pool:
        for this_thread, elsewhere in ((False, expected), (True, plain)):
            with VECTOR.apply(llama, this_thread=this_thread):
                assert_close(pool.submit(logits_of, llama, INPUTS).result(), elsewhere)
                assert_close(logits_of(llama, INPUTS), expected)


def test_threads_in_the_middle_of_different_prompts(llama):
    def generate(length):
        return llama.generate(**prompts(length), max_new_tokens=3, use_cache=False)

    def meet(*_):
        barrier.wait()

    expected, barrier = [], threading.Barrier(2, timeout=60)
    for length in (2, 5):
        with by_hand(llama, VECTOR, 3.0, "response", length):
            expected.append(generate(length))
    llama.model.layers[0].register_forward_pre_hook(meet)
    llama.generation_config.eos_token_id = None
    with VECTOR.apply(llama, 3.0, positions="response"), ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(generate, (2, 5))), expected)


def test_another_model_is_refused_unless_the_transfer_is_meant():
    model, other = tiny_model("llama"), tiny_model("llama", seed=1)
    model.name_or_path, other.name_or_path = "first", "second"
    vector = SteeringVector(VECTOR.directions, identify(model))
    with pytest.raises(ValueError, match=r"made for first.*model is second.*allow_transfer"):
        vector.apply(other)
    with vector.apply(other, allow_transfer=True):
        steered = logits_of(other, INPUTS)
    assert_close(steered, expected_logits(other, 1.0))
    model.name_or_path = "an alias"
    vector.check_model(model.bfloat16())
    for wrong, message in ((random_vector(width=8), "width 8"), (random_vector(blocks=[2]), "no block 2")):
        with pytest.raises(ValueError, match=message):
            wrong.apply(model, allow_transfer=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strength": float("nan")}, "strength must be finite"),
        ({"strength": [1.0, 1e39]}, "strength must be finite"),
        ({"strength": "2"}, "strength must be a number"),
        ({"strength": torch.ones(2, 2)}, "strength must be a number"),
        ({"strength": []}, "strength .* is empty"),
        ({"strength": [1, 2, 3]}, "strength has 3 entries, for 2 prompts"),
        ({"strength": 40, "mode": "project_out"}, "from 0 to 1"),
        ({"mode": "ablate"}, "mode must be one of"),
        ({"positions": "last"}, "positions must be one of"),
        ({"prompt_length": 2}, "no effect on positions 'all'"),
        ({"prompt_length": 0, "positions": "response"}, "prompt_length must be at least 1"),
        ({"prompt_length": [1, 2, 3], "positions": "response"}, "prompt_length has 3 entries"),
        ({"this_thread": "yes"}, "this_thread must be"),
    ],
)
def test_bad_options(llama, options, message):
    with pytest.raises((ValueError, TypeError), match=message), VECTOR.apply(llama, **options):
        logits_of(llama, INPUTS)
    assert oracle.untouched(llama)


def test_a_block_that_is_recomputed_never_gets_another_forwards_positions():
    model = tiny_model("llama")
    block = model.model.layers[0]
    block._call_impl = partial(checkpoint, block._call_impl, use_reentrant=False)
    with random_vector().apply(model, mode="project_out", positions="response"):
        loss = model(**prompts(4), use_cache=False).logits.sum()
        with pytest.raises(ValueError, match="gradient checkpointing"):
            loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_backward_after_the_block_is_right_or_refused(reentrant):
    def gradient(mode, checkpointed, inside):
        model = tiny_model("llama").train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with random_vector().apply(model, mode=mode):
            loss = model(**prompts(4), use_cache=False).logits.square().mean()
            if inside:
                loss.backward()
        if not inside:
            loss.backward()
        return model.model.layers[0].mlp.up_proj.weight.grad

    torch.testing.assert_close(gradient("add", True, False), gradient("add", False, True))
    torch.testing.assert_close(gradient("project_out", True, True), gradient("project_out", False, False))
    with pytest.raises(ValueError, match="inside the with block"):
        gradient("project_out", True, False)


def test_a_function_that_the_model_compiles_for_itself_stays_compiled():
    """As FlexAttention is."""
    runs = []

    def backend(graph, example):
        return lambda *args: runs.append(1) or graph(*args)

    activate = torch.compile(lambda states: states.relu(), backend=backend)

    class Activation(torch.nn.Module):
        def forward(self, states):
            return activate(states)

    model = tiny_model("llama")
    model.model.layers[0].mlp.act_fn = Activation()
    with random_vector().apply(model):
        model(**prompts(4))
    assert runs == [1]
