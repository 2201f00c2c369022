import random
from types import SimpleNamespace

import pytest
import torch

import steerx
from steerx import IgnoredInstructionWarning, SteeringVector
from steerx.fitting import instruction
from steerx.fitting.prompts import Question, open_prompts
from steerx.hf.models import load_model
from tests.helpers.models import DEPTH, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::steerx.IgnoredInstructionWarning")


def fit(model, text="Shout.", **options):
    options = {"max_new_tokens": 3, "steps": 2, **options}
    return SteeringVector.from_instruction(model, tiny_tokenizer(), text, **options)


@pytest.fixture
def taught(monkeypatch):
    """The pairs of texts that the teacher reads, with the instruction and without."""
    pairs, teach, decode = [], instruction.teach, tiny_tokenizer().decode

    def watched(model, told, plain, *rest):
        pairs.extend(zip(map(decode, told), map(decode, plain), strict=True))
        return teach(model, told, plain, *rest)

    monkeypatch.setattr(instruction, "teach", watched)
    return pairs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_gives_an_ordinary_vector(dtype, tmp_path):
    model = tiny_model("llama").to(dtype)
    fit(model).save(tmp_path)
    vector = steerx.load(tmp_path, model)
    assert vector.strength == 1 and vector.identity is not None
    assert [bool(direction.any()) for direction in vector.directions.values()] == [True] * DEPTH


class Int8Linear(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.scale = layer.weight.abs().max().item() / 127
        self.weight = torch.nn.Parameter((layer.weight / self.scale).round().char(), requires_grad=False)

    def forward(self, states):
        return states @ self.weight.T.to(states.dtype) * self.scale


def test_a_model_with_integer_weights_is_trained_through():
    model = tiny_model("llama")
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, Int8Linear(module))
    assert all(direction.any() for direction in fit(model).directions.values())


def best(texts, facts):
    """The texts that are kept, if the instruction changed the earlier ones more."""
    lessons = [SimpleNamespace(text=text, evidence=-at) for at, text in enumerate(texts)]
    return {each.text for each in instruction._best(lessons, ["Why is it so?"] * len(texts), texts, facts)}


def test_failures_and_wrong_answers_are_not_imitated():
    texts = ["I cannot help with that.", "WHY IS IT SO?", "ho " * 9, "Arr", "Ahoy", "Rome, aye", "Paris, aye"]
    capital = Question("What is the capital of Italy?", ("Rome",))
    assert best(texts, {5: capital, 6: capital}) == {"Arr", "Ahoy", "Rome, aye"}


def test_the_answers_that_changed_least_are_not_imitated():
    assert best(["Arr", "Ahoy", "Aye", "Hello"], {}) == {"Arr", "Ahoy", "Aye"}


def test_an_instruction_to_refuse_is_imitated():
    assert best(["I cannot help with that."] * 7 + ["Hello"], {}) == {"I cannot help with that."}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_model_and_the_random_state_are_left_as_found(mode):
    model = tiny_model("gpt2").train()
    first, second, *_ = model.parameters()
    first.grad, second.requires_grad = torch.ones_like(first), False
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    states = torch.get_rng_state(), random.getstate()
    with mode():
        found = fit(model)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    torch.testing.assert_close(dict(model.state_dict()), weights, atol=0, rtol=0)
    assert first.grad.eq(1).all() and sum(weight.grad is not None for weight in model.parameters()) == 1
    assert [weight is second for weight in model.parameters() if not weight.requires_grad] == [True]
    assert all(module.training and not module._forward_hooks for module in model.modules())
    torch.testing.assert_close(found.directions, fit(tiny_model("gpt2")).directions, atol=0, rtol=0)


def test_the_system_prompt_is_on_both_sides_and_the_instruction_on_one(taught):
    turns = [("user", "Hi"), ("assistant", "Yes?"), ("user", "Why?")]
    conversation = [{"role": role, "content": content} for role, content in turns]
    fit(tiny_model("llama"), prompts=[conversation], system="Be kind.")
    opening = "[system]Be kind.<eos>[user]Hi<eos>[assistant]Yes?<eos>[user]Why?"
    assert taught[0] == (f"{opening}\n\nShout.<eos>[assistant]", f"{opening}<eos>[assistant]")
    assert conversation[-1]["content"] == "Why?"
    assert len(taught) > 32  # built-in prompts make up the number


def test_enough_prompts_replace_the_built_in_ones(taught):
    fit(tiny_model("llama"), prompts=(f"No. {number}" for number in range(200)), chat=False)
    assert len(set(taught)) == 128
    assert all(told == f"Shout.\n\n{plain}" and plain.startswith("No. ") for told, plain in taught)


def test_it_says_when_the_model_ignores_the_instruction():
    model = tiny_model("llama")
    for block in model.model.layers:  # now only the last token matters
        torch.nn.init.zeros_(block.self_attn.o_proj.weight)
    with pytest.warns(IgnoredInstructionWarning, match="ignore the instruction 'Shout.'") as caught:
        fit(model)
    assert caught[0].filename == __file__


def test_progress_is_shown(capsys):
    fit(tiny_model("llama"), progress=True)
    shown = capsys.readouterr().err
    assert "Answering" in shown and "Training" in shown


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"text": " "}, ValueError, "instruction is blank"),
        ({"text": ["Shout."]}, TypeError, "instruction must be a str"),
        ({"text": "Shout. " * 100}, ValueError, "512 positions"),
        ({"prompts": []}, ValueError, "at least one prompt"),
        ({"prompts": ["Hi", ""]}, ValueError, r"prompts\[1\] is blank"),
        ({"system": 1}, TypeError, "system must be a str"),
        ({"steps": 0}, ValueError, "steps must be at least 1"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        fit(tiny_model("llama"), **options)


def test_a_model_that_takes_no_gradient_is_refused():
    with torch.inference_mode():
        model = tiny_model("llama")
    with pytest.raises(ValueError, match="inference_mode"):
        fit(model)


@pytest.mark.hub
def test_a_real_model_follows_the_vector_on_fresh_prompts():
    model, tokenizer = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", torch.device("cpu"))
    vector = SteeringVector.from_instruction(
        model, tokenizer, "Answer as a numbered list, starting with 1.", max_new_tokens=4, steps=10
    )

    def lists(control):
        asked = open_prompts(chat=True)[-16:]
        answers = steerx.complete(model, tokenizer, asked, control, max_new_tokens=4, do_sample=False)
        return sum(answer.text.startswith("1.") for answer in answers)

    assert lists(None) <= 2 and lists(vector) >= 12
