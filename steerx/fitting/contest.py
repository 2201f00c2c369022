"""The stages of `steerx.choose`, once the examples have been read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any

from steerx.evaluation.answering import is_refusal
from steerx.evaluation.completion import Completion
from steerx.examples.encoding import Examples
from steerx.fitting import contenders, search, tutoring
from steerx.fitting.choice import Choice
from steerx.fitting.prompts import harmful_requests, questions
from steerx.fitting.survey import Survey
from steerx.fitting.trials import Examiner, Setting, Trial, last_words
from steerx.processors.methods import SASA
from steerx.text import Prompt
from steerx.vectors import SteeringVector

_SCOUTED, _FINAL, _ELICITED = 6, 16, 48  # prompts
_FEWEST_ELICITED = 6  # sound answers with the effect, below which nothing is learnt from them
_ELICITED_EFFECT = 0.5
_TESTED_HARMFUL = 6  # the other harmful requests are for training
_WITHOUT_PUSH = 0.6  # of a tutor's strength, what DiffMean alone bears before the model refuses


@dataclass(eq=False)
class Contest:
    examiner: Examiner
    examples: Examples
    survey: Survey
    prompts: list[Prompt]  # the first are for trials, and the next for answers to learn from
    methods: set[str]
    on_stage: Callable[[str], object]

    def run(self, rivals: Sequence[Setting]) -> Choice:
        """``rivals`` compete beside the contenders that are made here."""
        examiner, asked = self.examiner, self.prompts[:_FINAL]
        self.on_stage("Asking the plain model")
        self._plain, tested, self._taught = examiner.baseline(asked, questions(examiner.chat))
        declined = examiner.declined(Setting("plain"), harmful_requests() if examiner.chat else [])
        harmful = [text.prompt for text in declined[:_TESTED_HARMFUL]]
        self._declined = declined[_TESTED_HARMFUL:]
        self._plain = replace(self._plain, declines=1.0 if harmful else None)
        self._answered = [each.completion for each in self._plain.answers if each.is_sound]
        prompted = examiner.after_examples(self.examples.positives, asked)
        self._scouted: list[Trial] = []
        self._scout_all(rivals)
        if not self._scouted:
            raise ValueError(
                f"{' and '.join(sorted(self.methods))} gave no control; let other methods compete"
            )
        self.on_stage("Testing the leaders")
        winner, *others = finalists = search.finals(
            examiner, self._scouted, self._plain, asked, tested, harmful
        )
        names = {trial.setting.name for trial in finalists}
        others += [trial for trial in self._scouted if trial.setting.name not in names]
        return Choice(winner, self._plain, prompted, tuple(others), held_out=self.survey.held_out)

    def _scout_all(self, rivals: Sequence[Setting]) -> None:
        examiner, model, survey = self.examiner, self.examiner.model, self.survey
        refusals = 0 * survey.gaps
        if examiner.chat and self._answered and not self._examples_refuse():
            refusals = contenders.refusal_directions(examiner, self._answered)
        # Sadness and fear lie partly along "I'm sorry, I cannot", which the examples do not ask for.
        vectors = contenders.diff_means(
            model, survey, contenders.without(survey.gaps, refusals), examiner.chat
        )
        self.on_stage("Trying blocks and strengths")
        self._scout(rivals, search.WIDE)
        if examiner.chat and self.methods & {"trained", "sasa"}:
            tutors = [
                Setting(name, tutoring.tutor(model, survey, each, refusals)) for name, each in vectors.items()
            ]
            best: Any = max(self._trials(tutors, search.WIDE), key=lambda trial: trial.effect).setting
            self._learn_from(best)
            vectors = {best.name: vectors[best.name].with_strength(_WITHOUT_PUSH * best.control.strength)}
        if "diffmean" in self.methods:
            self._scout([Setting(*each) for each in vectors.items()], search.WIDE, self._lead * examiner.chat)
        if survey.probe is not None:
            self._scout_sasa(Setting("SASA", SASA(model, survey.probe, contenders.BASE_BETA)))

    @property
    def _lead(self) -> float:
        return max((trial.effect for trial in self._scouted), default=0)

    def _examples_refuse(self) -> bool:
        return fmean(is_refusal(last_words(text)) for text in islice(self.examples.positives, 100)) > 0.5

    def _scout(self, settings: Sequence[Setting], step: float, to_beat: float = 0.0) -> None:
        self._scouted += self._trials(settings, step, to_beat)

    def _trials(self, settings: Sequence[Setting], step: float, to_beat: float = 0.0) -> list[Trial]:
        # A prompt that the plain model declines says little of what a control does to answers.
        declined = [each.completion.prompt for each in self._plain.answers if not each.is_sound]
        prompts = sorted(self.prompts[:_FINAL], key=declined.__contains__)[:_SCOUTED]
        return search.scout(self.examiner, settings, prompts, step, to_beat)

    def _scout_sasa(self, setting: Setting) -> None:
        """Its answers cost many times a vector's, so it gets more of them only if it starts well."""
        self.on_stage("Trying SASA")
        self._scout([setting], search.WIDE**2, self._lead)

    def _learn_from(self, tutor: Setting) -> None:
        examiner = self.examiner
        self.on_stage("Eliciting answers")
        (elicited,) = examiner.trials([tutor], self.prompts[_FINAL:][:_ELICITED])
        best = [
            each.completion for each in elicited.answers if each.is_sound and each.effect >= _ELICITED_EFFECT
        ]
        if len(best) < _FEWEST_ELICITED:
            return
        # No gradient passes through a model that was loaded under torch.inference_mode.
        if "trained" in self.methods and not any(each.is_inference() for each in examiner.model.parameters()):
            self.on_stage(f"Training a vector on the best {len(best)} answers")
            self._scout([self._trained(tutor, best)], search.NARROW)
        if "sasa" in self.methods and len(self._answered) > 1:
            self._scout_sasa(contenders.sasa_on_answers(examiner, best, self._answered))

    def _trained(self, tutor: Setting, best: list[Completion]) -> Setting:
        examiner = self.examiner
        recalled = examiner.ask(tutor, [question for question, _ in self._taught])
        forgotten = [plain for (_, plain), text in zip(self._taught, recalled, strict=True) if text is None]
        assert isinstance(tutor.control, SteeringVector)
        lessons = [*best, *filter(None, recalled)], forgotten + self._declined
        return Setting(
            "trained vector", tutoring.train(examiner.model, tutor.control, *lessons, examiner.seed)
        )
