"""The evidence for a control that `choose` did not pick: one from an instruction, or by a named method."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from steerx.controls import Control
from steerx.evaluation.completion import Completion
from steerx.examples.encoding import Examples
from steerx.fitting.answers import read_answers
from steerx.fitting.choice import Choice
from steerx.fitting.prompts import open_prompts, questions
from steerx.fitting.survey import survey
from steerx.fitting.trials import Examiner, Setting
from steerx.text import Prompt

_PROMPTS, _QUESTIONS = 12, 16
_INSTRUCTED = 2.0  # nats by which the instruction must make an answer likelier


def assess_examples(
    examiner: Examiner, setting: Setting, examples: Examples, prompts: Sequence[Prompt] | None
) -> Choice:
    examiner.rate = survey(examiner.model, examiner.tokenizer, examples, with_probe=False).rate
    asked = examiner.pool(prompts, open_prompts(examiner.chat))[:_PROMPTS]
    plain, known, _ = examiner.baseline(asked, questions(examiner.chat)[:_QUESTIONS])
    steered = examiner.with_facts(examiner.trials([setting], asked)[0], known)
    return Choice(steered, plain, examiner.after_examples(examples.positives, asked))


def assess_instruction(examiner: Examiner, vector: Control, instruction: str) -> Choice:
    """An answer has the effect if the model finds it clearly likelier with the instruction than without."""

    def rate(texts: Sequence[Completion], states: Tensor) -> Tensor:
        def surprisals(instruction: str | None) -> Tensor:
            prompts = [each.ids for each in examiner.encode([text.prompt for text in texts], instruction)]
            found, _ = read_answers(examiner.model, prompts, [text.ids for text in texts])
            return torch.stack([each.sum() for each in found])

        return (surprisals(None) - surprisals(instruction) > _INSTRUCTED).float()

    examiner.rate = rate
    # Training takes the first of the built-in prompts and questions, so the last are fresh.
    asked = open_prompts(examiner.chat)[-_PROMPTS:]
    plain, known, _ = examiner.baseline(asked, questions(examiner.chat)[-_QUESTIONS:])
    steered, prompted = (
        examiner.with_facts(examiner.trials([setting], asked)[0], known)
        for setting in (
            Setting("trained vector", vector),
            Setting("instruction in the prompt", None, instruction),
        )
    )
    # An instruction may itself ask for what looks like damage, such as one word or another language.
    return Choice(steered, plain, prompted, reference=prompted)
