"""A vector that imitates an instruction. `SteeringVector.from_instruction` describes the arguments."""

from __future__ import annotations

import random
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean
from typing import Any

import torch

from steerx._support.arguments import check_count
from steerx._support.progress import progress_bar
from steerx.evaluation.answering import is_refusal, repetition
from steerx.fitting import student
from steerx.fitting.prompts import Question, open_prompts, questions
from steerx.fitting.teacher import Lesson, teach
from steerx.hf.identity import identify
from steerx.hf.structure import text_stack
from steerx.text.chat import TemplateOptions, check_optional_text, checked_conversation
from steerx.text.prompts import Encoded, Prompt, encode_prompts
from steerx.text.tokens import tokens_of
from steerx.vectors import SteeringVector

_OPEN_PROMPTS, _QUESTIONS = 32, 16
_MOST_PROMPTS = 128
_MOST_STEPS = 100_000
_PASSES, _FEWEST_STEPS = 3, 18
_TOKENS_A_BATCH = 4096  # of the teacher's prompts and answers, which bounds its cache and its logits
_ROWS_A_BATCH = 48
_KEPT_SHARE = 0.75  # of the answers, those that the instruction changed most
_MOST_ECHOED, _MOST_REPEATED = 0.7, 0.3  # of an answer's words, and of its trigrams
_MOST_REFUSALS = 0.25
_LEAST_EFFECT = (
    0.15  # nats a token. On granite-4.0-350m, "Thank you." has 0.1 and "Be very enthusiastic." 0.3
)


class IgnoredInstructionWarning(UserWarning):
    """The model does not follow the instruction even in its prompt, so there is nothing to imitate."""


def from_instruction(
    model: Any,
    tokenizer: Any,
    instruction: str,
    *,
    prompts: Iterable[Prompt] | None,
    system: str | None,
    chat: bool | None,
    template_options: TemplateOptions,
    max_new_tokens: int,
    steps: int | None,
    seed: int,
    progress: bool | None,
) -> SteeringVector:
    _check(model, instruction, steps, seed)
    tokens = tokens_of(tokenizer)
    chat = tokens.has_template if chat is None else chat
    if chat and template_options is None:  # or else the tokens that are imitated would all be reasoning
        template_options = {"enable_thinking": False}

    def encode(texts: Iterable[Prompt], instruction: str | None = None) -> list[Encoded]:
        options: Any = {"system": system, "template_options": template_options}
        return encode_prompts(model, tokens, texts, chat, max_new_tokens, instruction, **options)

    own = [] if prompts is None else [each.prompt for each in encode(prompts)]
    asked, facts = _training_prompts(own, chat, seed)
    plain = encode(asked)
    # A chat model heeds most what it read last. A base model would go on with the instruction.
    told = encode([_followed_by(each, instruction) for each in asked]) if chat else encode(asked, instruction)

    with torch.inference_mode(False), fast_products(model):
        lessons = list(_lessons(model, told, plain, max_new_tokens, seed, progress))
        texts = [tokens.decode(lesson.answer) for lesson in lessons]
        _warn_if_ignored(instruction, lessons, texts)
        lessons = _best(lessons, [tokens.decode(each.ids) for each in plain], texts, facts)
        steps = steps or max(_FEWEST_STEPS, _PASSES * len(lessons) // student.LESSONS_A_STEP)
        with progress_bar("Training", steps, progress) as bar:
            bar.unit = "step"
            directions = student.train(model, lessons, steps, seed, bar.update)
    return SteeringVector(directions, identify(model))


def _check(model: Any, instruction: str, steps: int | None, seed: int) -> None:
    if not isinstance(instruction, str):
        raise TypeError(f"instruction must be a str, got {type(instruction).__name__}")
    if not instruction.strip():
        raise ValueError("instruction is blank; give one such as 'Answer in French.'")
    check_optional_text("instruction", instruction)
    if steps is not None:
        check_count("steps", steps, 1, _MOST_STEPS)
    check_count("seed", seed, 0, 2**63 - 1)
    stack = text_stack(model)
    if stack.head is None:
        raise ValueError(f"model must generate text, but {type(stack.model).__name__} has no unembedding")
    if any(weight.is_inference() for weight in model.parameters()):
        raise ValueError("model was loaded under torch.inference_mode, where no gradient can pass through it")


def _training_prompts(own: list[Prompt], chat: bool, seed: int) -> tuple[list[Prompt], dict[int, Question]]:
    """The prompts, and by their places those that have a known answer.

    Too few of the user's own would be learnt by heart, so built-in ones make up the number.
    """
    if len(own) >= _OPEN_PROMPTS:
        return random.Random(seed).sample(own, min(len(own), _MOST_PROMPTS)), {}
    asked = [*own, *open_prompts(chat)][:_OPEN_PROMPTS]
    facts = dict(enumerate(questions(chat)[:_QUESTIONS], len(asked)))
    return [*asked, *(question.prompt for question in facts.values())], facts


def _followed_by(prompt: Prompt, instruction: str) -> Prompt:
    if isinstance(prompt, str):
        return f"{prompt}\n\n{instruction}"
    messages = checked_conversation("a prompt", prompt)
    last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    messages[last]["content"] += f"\n\n{instruction}"
    return messages


def fast_products(model: Any) -> AbstractContextManager[Any]:
    """A float32 model computes in bfloat16 on a CPU that has instructions for it, which halves the time."""
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    if native and all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters()):
        return torch.autocast("cpu", torch.bfloat16)
    return nullcontext()


def _lessons(
    model: Any, told: list[Encoded], plain: list[Encoded], length: int, seed: int, progress: bool | None
) -> Iterator[Lesson]:
    generator = torch.Generator().manual_seed(seed)
    size = max(1, min(_ROWS_A_BATCH, _TOKENS_A_BATCH // (max(len(each.ids) for each in told) + length)))
    with progress_bar("Answering", len(told), progress) as bar:
        for at in range(0, len(told), size):
            rows = ([each.ids for each in side[at : at + size]] for side in (told, plain))
            for lesson in teach(model, next(rows), next(rows), length, generator):
                bar.update()
                yield lesson


def _warn_if_ignored(instruction: str, lessons: Sequence[Lesson], texts: Sequence[str]) -> None:
    if fmean(map(is_refusal, texts)) > _MOST_REFUSALS:
        found = "often refuses to answer under the instruction {!r:.200}, and so may the vector"
    elif fmean(lesson.effect for lesson in lessons) < _LEAST_EFFECT:
        found = "seems to ignore the instruction {!r:.200} even in its prompt, so the vector will do little"
    else:
        return
    advice = "Reword the instruction, or try a larger model"
    warnings.warn(f"the model {found.format(instruction)}. {advice}", IgnoredInstructionWarning, stacklevel=4)


def _is_an_answer(prompt: str, text: str) -> bool:
    """Not a refusal, a loop or the prompt's own words given back."""
    asked, said = (re.findall(r"\w+", each.casefold()) for each in (prompt, text))
    echoes = sum(map(set(asked).__contains__, said)) > _MOST_ECHOED * len(said)
    return not (is_refusal(text) or echoes or repetition([*map(said.index, said)]) > _MOST_REPEATED)


def _best(
    lessons: Sequence[Lesson], prompts: Sequence[str], texts: Sequence[str], facts: dict[int, Question]
) -> list[Lesson]:
    """The right answers to the questions, and of the other answers those that the instruction changed most.

    A failure to answer is a large change too, so failures are left out first. If nearly all answers look
    like failures, that is what the instruction asks for.
    """
    right = [lessons[at] for at, question in facts.items() if question.is_answered(texts[at])]
    others = [at for at in range(len(lessons)) if at not in facts]
    answers = [at for at in others if _is_an_answer(prompts[at], texts[at])]
    kept = answers if 4 * len(answers) >= len(others) else others
    kept.sort(key=lambda at: -lessons[at].evidence)
    return right + [lessons[at] for at in kept[: round(_KEPT_SHARE * len(others))]]
