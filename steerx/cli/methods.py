"""``steerx fit``'s ways from examples to a control, and from a control to a strength."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import steerx
from steerx.cli import console
from steerx.tables import Contrast, Prompt

_BELOW_THE_MOST = 0.5  # of the KL that a control can reach: there it still follows its strength


def chosen(
    options: Namespace, model: Any, tokenizer: Any, data: Contrast, sae: Any, prompts: Any, group: Any
) -> steerx.Choice:
    return steerx.choose(
        model,
        tokenizer,
        data.positives,
        data.negatives,
        prompts=data.prompts,
        trial_prompts=prompts,
        methods=None if options.method == "auto" else options.method,
        on_stage=lambda text: stage(options, text),
        group=group,
        **_sae_options(options, model, sae),
        **{name: getattr(options, name) for name in ("chat", "system", "seed", "batch_size")},
        progress=console.progress(options),
    )


def named(
    options: Namespace, model: Any, tokenizer: Any, data: Contrast, reading: dict[str, Any], sae: Any = None
) -> Any:
    """The probe or the vector of ``--method``, fitted on the texts as they are."""
    texts = {"positives": data.positives, "negatives": data.negatives, "prompts": data.prompts, **reading}
    if options.method == "probe":
        return steerx.Probe.fit(model, tokenizer, **texts)
    if options.method == "diffmean":
        return steerx.SteeringVector.fit(model, tokenizer, layers=options.layers, **texts)
    return steerx.sae_logits(model, tokenizer, **_sae_options(options, model, sae), **texts)


def stage(options: Namespace, text: str) -> None:
    """A fit takes minutes, so it says where it is even where no bar is drawn."""
    if options.progress is not False:
        console.note(f"{text} ...")


def _sae_options(options: Namespace, model: Any, sae: Any) -> dict[str, Any]:
    from steerx.saelogits import EntailmentJudge

    if not sae:
        return {}
    return {
        "sae": sae.to(model.device),
        "judge": options.judge and EntailmentJudge(options.judge),
        **{name: getattr(options, name) for name in ("concept", "exclude", "allow_transfer")},
    }


def held_out(
    options: Namespace, model: Any, tokenizer: Any, data: Contrast, reading: dict[str, Any]
) -> dict[str, Any] | None:
    """The accuracy of a second fit, on a part of the data. SAELogits' vector is no classifier."""
    from steerx.cli import heldout

    parts = None if options.method == "sae" else heldout.split(data)
    if parts is None:
        return None
    stage(options, "Testing on held-out texts")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the whole fit has given them
            trial = named(options, model, tokenizer, parts[0], reading)
            return heldout.accuracy(model, tokenizer, trial, *parts, **reading)
    except ValueError as error:
        console.warn(f"there is no held-out accuracy, because a part of the texts cannot be fitted: {error}")
        return None


def calibrated(
    options: Namespace, model: Any, tokenizer: Any, control: Any, prompts: Sequence[Prompt]
) -> tuple[float, float]:
    """The strength, and the KL that it gives."""
    stage(options, "Calibrating the strength")
    settings = {name: getattr(options, name) for name in ("chat", "system", "seed", "batch_size")}
    settings["progress"] = console.progress(options)
    try:
        return steerx.calibrate(model, tokenizer, control, prompts, options.kl, **settings), options.kl
    except steerx.UnreachableBudgetError as error:
        kl = _BELOW_THE_MOST * error.reached
        if not 0 < kl < options.kl:
            raise
        console.warn(f"--kl {options.kl:g} is out of reach: the most is {error.reached:.3g}. Using {kl:.3g}")
        return steerx.calibrate(model, tokenizer, control, prompts, kl, **settings), kl
