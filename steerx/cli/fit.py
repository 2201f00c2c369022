"""``steerx fit``."""

from __future__ import annotations

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import steerx
from steerx.cli import console, declare, inspect, values
from steerx.cli.outputs import check_output
from steerx.fitting.prompts import open_prompts
from steerx.tables import Contrast, Prompt, read_examples, read_prompts

_METHOD_OF = {"layers": "diffmean", "sae": "sae", "concept": "sae", "exclude": "sae", "judge": "sae"}
_BELOW_THE_MOST = 0.5  # of the KL that a control can reach: there it still follows its strength

SUMMARY = "Make a control from examples, and calibrate its strength."
EXAMPLES = [
    "--model gpt2 --data reviews.csv --positive happy --out happy",
    "--model gpt2 --data glad.txt glum.txt --method diffmean --out glad",
    "--model gpt2 --data emotions.jsonl --positive joy --sae my-sae --concept joy --out joy",
]


def add_options(parser: ArgumentParser) -> None:
    declare.model(parser)
    declare.examples(parser, "the label to steer toward", required=True)
    method = parser.add_argument_group("method")
    method.add_argument(
        "--method", choices=("probe", "diffmean", "sae"), help="(default: probe, or sae with --sae)"
    )
    declare.option(
        method, "--layers", values.layers, "L,L", "diffmean's blocks, or all (default: the middle one)"
    )
    declare.option(method, "--sae", values.text, "S", "an SAE's folder or hub id")
    declare.option(
        method, "--concept", values.text, "C", "a word or phrase for what the SAE's latents should mean"
    )
    declare.repeated(method, "--exclude", values.text, "TOPIC", "drop this topic's latents; may be repeated")
    about = "the entailment model that picks the latents (default: facebook/bart-large-mnli)"
    declare.option(method, "--judge", values.text, "M", about)
    strength = parser.add_argument_group("calibration")
    declare.option(
        strength, "--kl", values.above_zero, "X", "the KL a token from the plain model", default=0.3
    )
    declare.prompts(strength, "to calibrate on (default: the examples' prompts, or neutral ones)")
    declare.output(parser, "DIR", "the control's folder", required=True)


def run(options: Namespace) -> None:
    _settle_method(options)
    if options.out.suffix in (".gguf", ".safetensors") and not options.out.is_dir():
        options.refuse(f"--out names a folder, and {options.out} looks like a file")
    data = read_examples(
        options.data,
        options.positive,
        options.negative,
        text_column=options.text_column,
        label_column=options.label_column,
        prompt_column=options.prompt_column,
        column_required=not options.prompts,
        encoding=options.encoding,
    )
    prompts = options.prompts and read_prompts(
        options.prompts,
        options.prompt_column,
        encoding=options.encoding,
        column_required=not data.prompt_column,
    )

    from steerx._support.storage import CONTROL_FILE
    from steerx.cli import record

    for name in CONTROL_FILE, record.RECORD_FILE:
        check_output(options.out / name, options)

    from steerx.cli.runtime import loaded, quiet_transformers

    with quiet_transformers():
        sae = options.sae and steerx.SAE.load(options.sae)
    with loaded(options) as (model, tokenizer, group):
        chat = bool(tokenizer.chat_template) and options.chat is None
        data = data if chat else data.as_texts()
        prompts = prompts or data.prompts or open_prompts(chat)[:32]
        if data.prompts and not chat:  # the space belongs to the next word's token
            spaced = [[f" {text}" for text in texts] for texts in (data.positives, data.negatives)]
            data = replace(data, positives=spaced[0], negatives=spaced[1])
        reading = {
            "prompt_format": "chat_completion" if data.prompts and chat else "raw",
            "batch_size": options.batch_size,
            "progress": console.progress(options),
            "group": group,
        }
        console.status(options, f"Fitting on {len(data.positives) + len(data.negatives):,} texts")
        control = _fit(options, model, tokenizer, data, reading, sae)
        control = steerx.SASA(model, control) if options.method == "probe" else control
        facts = {"method": options.method, "examples": data.labels, "held_out": None, "kl": None}
        if console.is_first():
            record.save(options.out, control, facts)  # now, so that nothing below can lose it
        try:
            facts["held_out"] = _held_out(options, model, tokenizer, data, reading)
            if not console.is_first():
                return
            record.save(options.out, control, facts)
            strength, facts["kl"] = _calibrate(options, model, tokenizer, control, prompts)
        except Exception as error:
            kept = f"The fit is saved in {options.out} without a calibrated strength; steerx sweep finds one"
            raise RuntimeError(f"{console.explain(error).rstrip('.')}. {kept}") from error
        record.save(options.out, control.with_strength(strength), facts)
    inspect.show(options, options.out)


def _settle_method(options: Namespace) -> None:
    options.method = options.method or ("sae" if options.sae else "probe")
    for name, method in _METHOD_OF.items():
        if getattr(options, name) and options.method != method:
            options.refuse(f"--{name} needs --method {method}")
    if options.method == "sae" and not (options.sae and options.concept):
        options.refuse("--method sae needs --sae and --concept")


def _fit(
    options: Namespace, model: Any, tokenizer: Any, data: Contrast, reading: dict[str, Any], sae: Any = None
) -> Any:
    texts, reading = (data.positives, data.negatives), {**reading, "prompts": data.prompts}
    if options.method == "probe":
        return steerx.Probe.fit(model, tokenizer, *texts, **reading)
    if options.method == "diffmean":
        return steerx.SteeringVector.fit(model, tokenizer, *texts, options.layers, **reading)
    from steerx.saelogits import EntailmentJudge

    reading.update(
        judge=options.judge and EntailmentJudge(options.judge),
        exclude=options.exclude,
        allow_transfer=options.allow_transfer,
    )
    return steerx.sae_logits(model, tokenizer, sae.to(model.device), *texts, options.concept, **reading)


def _held_out(
    options: Namespace, model: Any, tokenizer: Any, data: Contrast, reading: dict[str, Any]
) -> dict[str, Any] | None:
    """The accuracy of a second fit, on a part of the data. SAELogits' vector is no classifier."""
    from steerx.cli import heldout

    parts = None if options.method == "sae" else heldout.split(data)
    if parts is None:
        return None
    console.status(options, "Testing on held-out texts")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the whole fit has given them
            trial = _fit(options, model, tokenizer, parts[0], reading)
            return heldout.accuracy(model, tokenizer, trial, *parts, **reading)
    except ValueError as error:
        console.warn(f"there is no held-out accuracy, because a part of the texts cannot be fitted: {error}")
        return None


def _calibrate(
    options: Namespace, model: Any, tokenizer: Any, control: Any, prompts: Sequence[Prompt]
) -> tuple[float, float]:
    """The strength, and the KL that it gives."""
    console.status(options, "Calibrating the strength")
    settings = {name: getattr(options, name) for name in ("chat", "seed", "batch_size")}
    settings["progress"] = console.progress(options)
    try:
        return steerx.calibrate(model, tokenizer, control, prompts, options.kl, **settings), options.kl
    except steerx.UnreachableBudgetError as error:
        kl = _BELOW_THE_MOST * error.reached
        if not 0 < kl < options.kl:
            raise
        console.warn(f"--kl {options.kl:g} is out of reach: the most is {error.reached:.3g}. Using {kl:.3g}")
        return steerx.calibrate(model, tokenizer, control, prompts, kl, **settings), kl
