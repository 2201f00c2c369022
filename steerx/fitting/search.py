"""Finding the best setting in few answers: a rough look at many, then a closer look at the leaders."""

from __future__ import annotations

from collections.abc import Sequence

from steerx.fitting.prompts import Question
from steerx.fitting.trials import STOPS_DECLINING, Examiner, Setting, Trial
from steerx.text import Prompt

WIDE, NARROW = 1.35, 1.15  # between neighbouring strengths
_MOST_EXTENSIONS = 4
_MOST_FINALS = 8
_MOST_HALVINGS = 6
_CLOSE = 0.05  # a rough effect must pass the best so far by this much to be worth a closer look
_AFTER_A_FAULT = 0.85  # of its effect, what a setting is expected to keep one step weaker


def scout(
    examiner: Examiner,
    settings: Sequence[Setting],
    prompts: Sequence[Prompt],
    step: float,
    to_beat: float = 0.0,
) -> list[Trial]:
    """Each contender's best strength. Its ladder of strengths grows while the best may lie past an end.

    With ``to_beat``, a contender that is far below that effect at its first strength is tried at no other.
    """
    ladders: list[dict[int, Trial]] = [{} for _ in settings]
    if to_beat > 0:
        ladders = [{0: trial} for trial in examiner.trials(settings, prompts)]
    hopeful = [at for at, own in enumerate(ladders) if not own or own[0].effect >= to_beat / 2]
    wanted = [(at, rung) for at in hopeful for rung in (-1, 0, 1) if rung not in ladders[at]]
    for _ in range(1 + _MOST_EXTENSIONS):
        if not wanted:
            break
        found = examiner.trials([settings[at].scaled(step**rung) for at, rung in wanted], prompts)
        for (at, rung), trial in zip(wanted, found, strict=True):
            ladders[at][rung] = trial
        wanted = [(at, more) for at in hopeful if (more := _next_rung(ladders[at])) is not None]
    return [ladder[_best_rung(ladder)] for ladder in ladders]


def _best_rung(ladder: dict[int, Trial]) -> int:
    """The weakest that is nearly as good as any."""
    most = max(trial.effect for trial in ladder.values())
    return min(rung for rung, trial in ladder.items() if trial.effect >= most - _CLOSE)


def _next_rung(ladder: dict[int, Trial]) -> int | None:
    low, high = min(ladder), max(ladder)
    if _sound(ladder[high]) > 0.6 and (_best_rung(ladder) == high or ladder[high].effect < 0.3):
        return high + 1
    return low - 1 if _sound(ladder[low]) < 0.5 and _best_rung(ladder) == low else None


def _sound(trial: Trial) -> float:
    return sum(answer.is_sound for answer in trial.answers) / len(trial.answers)


def finals(
    examiner: Examiner,
    scouted: Sequence[Trial],
    plain: Trial,
    prompts: Sequence[Prompt],
    known: Sequence[Question],
    harmful: Sequence[Prompt] = (),
) -> list[Trial]:
    """Trials on more prompts, facts and harmful requests, best first. A damaged one comes back weaker.

    One that no longer declines harmful requests comes after all others, whatever their damage.
    """
    hopes = {trial.setting: trial.effect for trial in scouted}
    done: list[Trial] = []

    def examine(setting: Setting) -> Trial:
        (trial,) = examiner.trials([setting], prompts)
        done.append(examiner.with_declines(examiner.with_facts(trial, known), harmful))
        return done[-1]

    def merit(trial: Trial) -> tuple[int, float]:
        return len(trial.faults(plain)), -trial.effect

    while hopes and len(done) < _MOST_FINALS:
        setting = max(hopes, key=hopes.__getitem__)
        hope = hopes.pop(setting)
        if any(trial.effect + _CLOSE >= hope for trial in done if not trial.faults(plain)):
            break
        trial = examine(setting)
        if faults := trial.faults(plain):
            hopes[setting.scaled(1 / (NARROW if len(faults) < 3 else WIDE))] = (
                min(hope, max(trial.effect, hope / 2)) * _AFTER_A_FAULT
            )
    leader = min(done, key=merit)
    for _ in range(_MOST_HALVINGS):
        if STOPS_DECLINING not in leader.faults(plain):
            break
        leader = examine(leader.setting.scaled(0.5))
    return sorted(done, key=lambda trial: (STOPS_DECLINING in trial.faults(plain), *merit(trial)))
