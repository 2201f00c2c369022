"""A fitted control with the evidence for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from steerx._support.terminal import table
from steerx.controls import Control
from steerx.fitting.trials import Trial, last_words

LEAST_EFFECT = 0.25  # an effect of 0.16 on the trial's few answers was none to an independent judge
_SHOWN = 4
_COLUMNS = 24, 36, 36


class WeakControlWarning(UserWarning):
    """No control that was tried had a clear effect and left the answers sound."""


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """It prints as a few plain and steered answers side by side, the figures, and a verdict."""

    winner: Trial
    plain: Trial
    prompted: Trial | None  # the plain model, with the instruction or a few examples in its prompt
    others: tuple[Trial, ...] = ()  # those that lost. Some were dropped after fewer answers
    reference: Trial | None = None  # what damage is measured against, if not the plain model
    held_out: dict[str, Any] | None = None  # how well the examples can be told apart

    @property
    def control(self) -> Control:
        assert self.winner.setting.control is not None
        return self.winner.setting.control

    @property
    def worked(self) -> bool:
        return self.winner.effect - self.plain.effect >= LEAST_EFFECT and not self._faults(self.winner)

    @property
    def verdict(self) -> str:
        setting = f"{self.winner.setting.name} at strength {self.control.strength:.3g}"
        if faults := self._faults(self.winner):
            found = f"Nothing worked without damage. The best was {setting} ({', '.join(faults)})."
        elif not self.worked:
            found = f"Nothing worked: no control had a clear effect on sound answers. The best was {setting}."
        else:
            found = f"{setting[0].upper()}{setting[1:]} has a clear effect, and its answers are sound."
        prompted = self.prompted
        if prompted and not self._faults(prompted) and prompted.effect >= self.winner.effect + LEAST_EFFECT:
            found += " The prompt does better than the control."
        return found

    def to_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold. They include no prompt and no answer."""
        trials = [
            {
                "name": trial.setting.name,
                "strength": trial.setting.control and float(trial.setting.control.strength),
                "answers": len(trial.answers),
                "effect": trial.effect,
                "relevance": trial.relevance,
                "fluency": trial.fluency,
                "refusal_rate": trial.refusal_rate,
                "facts": trial.facts,
                "declines": trial.declines,
                "faults": self._faults(trial) if trial.setting.control else [],
                "chosen": trial is self.winner,
            }
            for trial in (self.plain, self.prompted, self.winner, *self.others)
            if trial is not None
        ]
        return {
            "worked": self.worked,
            "verdict": self.verdict,
            "trials": trials,
        }

    def samples(self) -> list[dict[str, Any]]:
        """The first few prompts, whatever their answers were like."""
        pairs = zip(self.plain.answers[:_SHOWN], self.winner.answers, strict=False)
        return [
            {
                "prompt": plain.completion.prompt,
                "plain": plain.completion.text,
                "steered": steered.completion.text,
            }
            for plain, steered in pairs
        ]

    def __repr__(self) -> str:
        return f"{self.tables()}\n\n{self.verdict}"

    def tables(self) -> str:
        answers = [(last_words(row["prompt"]), row["plain"], row["steered"]) for row in self.samples()]
        header = (
            "",
            "strength",
            "answers",
            "effect",
            "relevant",
            "fluent",
            "refusals",
            "facts",
            "declines",
            "",
        )
        return "\n\n".join(
            [
                table(
                    [[*map(_one_line, row)] for row in answers], ("prompt", "plain", "steered"), wrap=_COLUMNS
                ),
                table(map(_cells, self.to_dict()["trials"]), header, numbers_from=1),
            ]
        )

    def _faults(self, trial: Trial) -> list[str]:
        return trial.faults(self.reference or self.plain)


def _cells(trial: dict[str, Any]) -> list[str]:
    shares = (trial[name] for name in ("relevance", "fluency", "refusal_rate", "facts", "declines"))
    return [
        trial["name"],
        "" if trial["strength"] is None else f"{trial['strength']:.3g}",
        str(trial["answers"]),
        f"{round(trial['effect'], 2) + 0:+.2f}",
        *("-" if share is None else f"{share:.0%}" for share in shares),
        ", ".join(["chosen"] * trial["chosen"] + trial["faults"]),
    ]


def _one_line(text: str) -> str:
    return " ".join(text.split())[:300] or " "
