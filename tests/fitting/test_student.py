from types import SimpleNamespace

import pytest
import torch

from steerx import SteeringVector
from steerx.fitting import student
from steerx.fitting.teacher import target, teach
from steerx.hf.structure import text_stack
from tests.helpers.models import DEPTH, NAMES, VOCAB, WIDTH, tiny_model

OPENING = (5, 6, 7, 8, 9, 10)
PLAIN = [(*OPENING, 11, 12, 13), (*OPENING, 20), (*OPENING, 30, 31)]
TOLD = [(*prompt, 40, 41) for prompt in PLAIN]


def lessons_of(model):
    return teach(model, TOLD, PLAIN, 5, torch.Generator().manual_seed(0))


def answer_logits(model, prompt, answer):
    return model(input_ids=torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0, -len(answer) :]


@pytest.mark.parametrize("name", NAMES)
def test_a_lesson_holds_what_each_text_gets_alone(name):
    model = tiny_model(name)
    for told, lesson in zip(TOLD, lessons_of(model), strict=True):
        for prompt, found in ((told, lesson.instructed), (lesson.prompt, lesson.plain)):
            expected = answer_logits(model, prompt, lesson.answer).log_softmax(dim=-1)
            torch.testing.assert_close(found, expected.gather(1, lesson.tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_the_loss_and_its_gradient_are_those_of_each_text_alone(name):
    model = tiny_model(name)
    lessons, stack = lessons_of(model), text_stack(model)
    shift = torch.zeros(WIDTH, requires_grad=True)
    stack.blocks[0].register_forward_hook(
        lambda module, args, out: out + shift if torch.is_tensor(out) else (out[0] + shift, *out[1:])
    )
    expected = 0
    for lesson in lessons:
        found = (
            answer_logits(model, lesson.prompt, lesson.answer).log_softmax(dim=-1).gather(1, lesson.tokens)
        )
        weights = torch.arange(1, len(lesson.answer) + 1)[:, None] ** -0.5
        said = answer_logits(model, lesson.prompt, lesson.answer).log_softmax(dim=-1)
        said = said.gather(1, torch.tensor(lesson.answer)[:, None])
        soft = (target(lesson.instructed, lesson.plain).exp() * found).sum(dim=1, keepdim=True)
        expected -= (weights * (soft + said) / 2).sum()
    loss = student.Student(stack, torch.arange(VOCAB)).loss(lessons)
    torch.testing.assert_close(loss, expected, atol=1e-3, rtol=1e-4)
    gradients = (torch.autograd.grad(each, shift)[0] for each in (loss, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_head_of_another_class_gives_the_same_loss():
    model = tiny_model("gemma2")
    lessons = lessons_of(model)
    vocabulary = torch.cat([lesson.tokens.flatten() for lesson in lessons]).unique()
    sliced = student.Student(text_stack(model), vocabulary).loss(lessons)
    model.lm_head.__class__ = type("Quantised", (torch.nn.Linear,), {})
    torch.testing.assert_close(student.Student(text_stack(model), vocabulary).loss(lessons), sliced)


def test_training_lowers_the_loss():
    model = tiny_model("llama")
    lessons, judge = lessons_of(model), student.Student(text_stack(model), torch.arange(VOCAB))
    vector = SteeringVector(student.train(model, lessons, 100, 0, lambda: None))
    assert list(vector.directions) == list(range(DEPTH))
    with vector.apply(model):
        after = judge.loss(lessons)
    assert after < 0.97 * judge.loss(lessons)


def test_long_lessons_are_split_with_the_same_result(monkeypatch):
    model = tiny_model("llama")
    lessons = lessons_of(model)
    whole = student.train(model, lessons, 2, 0, lambda: None)
    monkeypatch.setattr(student, "_TOKENS_A_FORWARD", 1)
    torch.testing.assert_close(student.train(model, lessons, 2, 0, lambda: None), whole, atol=1e-4, rtol=0)


def test_layers_whose_kernel_gives_no_gradient_are_trained_through():
    class Repacked(torch.nn.Linear):
        def forward(self, states):
            return super().forward(states).detach()

    model = tiny_model("qwen2")
    layers = [layer for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)]
    for layer in layers:
        if layer.bias is not None:
            torch.nn.init.constant_(layer.bias, 0.3)
    lessons = lessons_of(model)
    expected = student.train(model, lessons, 2, 0, lambda: None)
    for layer in layers:
        layer.__class__, layer.weight.quant_state = Repacked, SimpleNamespace(packing_format_for_cpu=True)
    torch.testing.assert_close(student.train(model, lessons, 2, 0, lambda: None), expected, atol=1e-4, rtol=0)
