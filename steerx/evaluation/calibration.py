"""The strength at which a control meets a budget of KL a token."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from steerx._support.arguments import check_count, checked_number
from steerx._support.limits import MAX_TEXTS
from steerx._support.progress import progress_bar
from steerx.controls.control import Control, single_strength
from steerx.evaluation.completion import Writer
from steerx.evaluation.divergence import Rollout, rough_roll_out
from steerx.text import TemplateOptions
from steerx.text.prompts import Encoded, Prompt, encode_prompts

_PILOT_TEXTS, _PILOT_TOKENS = 4, 8
_NEAR = math.log(1.5)  # texts written at a strength this close to the answer stand in for its own
_TOLERANCE = math.log(1.12)  # from this close to the budget, the last step is extrapolated
_LONGEST_STEP = math.log(16)
_UNTOUCHED = 1e-5  # of the budget: a text below this was not steered, as under a gate, and does not count
_RANGE = (1e-12, 1e9)


class UnreachableBudgetError(ValueError):
    """No strength gives the KL that was asked for. ``reached`` is the nearest, found at ``strength``."""

    def __init__(self, budget: float, reached: float, strength: float) -> None:
        super().__init__(budget, reached, strength)
        self.budget, self.reached, self.strength = budget, reached, strength

    def __str__(self) -> str:
        return (
            f"a KL of {self.budget:g} a token is unreachable: the nearest that this control comes is "
            f"{self.reached:.3g}, at strength {self.strength:.3g}"
        )


def calibrate(
    model: Any,
    tokenizer: Any,
    control: Control,
    prompts: Iterable[Prompt],
    kl: float = 0.3,
    *,
    samples: int = 32,
    max_new_tokens: int = 24,
    chat: bool | None = None,
    system: str | None = None,
    template_options: TemplateOptions = None,
    batch_size: int = 32,
    seed: int = 0,
    progress: bool | None = None,
    **generation: Any,
) -> float:
    """The beta or strength at which the steered text's mean KL a token from the plain model is ``kl`` nats.

    It has the sign of the control's own, and the control is not changed. Banning the tokens that are not
    candidates does not count. Raises `UnreachableBudgetError` if no strength will do.

    It writes texts, solves for the strength on them, and writes more at that strength, because the KL depends
    on the text. Four times the samples halve the error. With a text classifier, the KL is estimated from a
    weighted sample of six candidates a token.

    The KL is taken along the steered text, before temperature, top-k and top-p.

    Args:
        samples: how many texts to measure on, from prompts evenly spaced in the list.
        max_new_tokens: their length. KL often falls along a text, so use a length near your own.

    The other arguments are those of `complete`.
    """
    own, budget = single_strength(control), checked_number("kl", kl)
    if budget <= 0:
        raise ValueError(f"kl must be above 0, got {kl}")
    check_count("samples", samples, 2, MAX_TEXTS)
    writer = Writer(model, tokenizer, max_new_tokens, batch_size, seed, generation)
    encoded = encode_prompts(
        model, tokenizer, prompts, chat, max_new_tokens, system=system, template_options=template_options
    )
    chosen = [encoded[at * len(encoded) // samples] for at in range(samples)]
    sign, calls = math.copysign(1, own), count()

    def write(writer: Writer, prompts: Sequence[Encoded], at: _Point) -> list[Rollout]:
        steering, rollouts = control.with_strength(sign * at.strength), []
        for batch in writer.batches(prompts):
            rollouts.append(rough_roll_out(writer, steering, batch, next(calls)))
            bar.update(len(batch))
        return rollouts

    def solve(rollouts: Sequence[Rollout], start: _Point) -> _Point:
        def mean_kl(strength: float) -> float:
            texts = [text for rollout in rollouts for text in rollout.kl(sign * strength)]
            steered = [text for text in texts if text.nanmean() > _UNTOUCHED * budget]
            return float(torch.cat(steered or texts).nanmean())

        return _solve(mean_kl, budget, start)

    # KL depends on the text, and the text on the strength. So write, solve on those texts, and write again.
    pilot = chosen[:: max(1, samples // _PILOT_TEXTS)]
    few, others = chosen[::4], [prompt for at, prompt in enumerate(chosen) if at % 4]
    with progress_bar("Calibrating", len(pilot) + samples, progress) as bar:
        point = _Point(abs(own) or 1.0, math.nan, 2.0)
        point = solve(write(shortened(writer, _PILOT_TOKENS), pilot, point), point)
        for _ in range(4):
            written_at, rollouts = point, write(writer, few, point)
            point = solve(rollouts, point)
            if abs(math.log(point.strength / written_at.strength)) < _NEAR or point.kl != budget:
                break
            bar.total += len(few)
        if budget / 2 < point.kl < budget * 2:
            point = solve(rollouts + write(writer, others, point), point)
    if point.kl != budget:
        raise UnreachableBudgetError(budget, point.kl, sign * point.strength)
    return sign * point.strength


def shortened(writer: Writer, tokens: int) -> Writer:
    """A writer that stops after at most so many tokens."""
    generation = {name: value for name, value in writer.generation.items() if name != "min_new_tokens"}
    return replace(writer, max_new_tokens=min(writer.max_new_tokens, tokens), generation=generation)


@dataclass(frozen=True)
class _Point:
    strength: float
    kl: float
    slope: float  # of log KL against log strength: 2 for a weak control, 0 for a saturated one


def _solve(mean_kl: Callable[[float], float], budget: float, start: _Point) -> _Point:
    """Where the curve meets the budget, or comes nearest: the secant method on logarithms, kept bracketed."""
    (low, high), strength, slope = _RANGE, start.strength, max(start.slope, 0.5)
    seen: list[_Point] = []
    while high > 1.01 * low:
        kl = mean_kl(strength)
        miss = _miss(kl, budget)
        if seen:
            slope = (miss - _miss(seen[-1].kl, budget)) / math.log(strength / seen[-1].strength)
            slope = min(max(slope, 0.01), 4.0)
        if abs(miss) < _TOLERANCE:
            return _Point(strength * math.exp(-miss / max(slope, 0.5)), budget, slope)
        seen.append(_Point(strength, kl, slope))
        low, high = (strength, high) if miss < 0 else (low, strength)
        strength *= math.exp(min(max(-miss / slope, -_LONGEST_STEP), _LONGEST_STEP))
        if not low < strength < high:
            if low == _RANGE[0] or high == _RANGE[1]:
                break
            strength = math.sqrt(low * high)
    nearest = min(abs(_miss(point.kl, budget)) for point in seen)
    return next(point for point in seen if abs(_miss(point.kl, budget)) < nearest + 0.02)


def _miss(kl: float, budget: float) -> float:
    return math.log(min(max(kl, 1e-30), 1e30) / budget)
