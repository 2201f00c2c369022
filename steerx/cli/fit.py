"""``steerx fit``."""

from __future__ import annotations

import tempfile
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import steerx
from steerx.cli import console, declare, inspect, methods, values
from steerx.cli.outputs import check_output
from steerx.fitting.prompts import open_prompts
from steerx.tables import Contrast, Prompt, read_examples, read_prompts
from steerx.tables.cells import NO_PROMPTS
from steerx.tables.text import name_key

_NAMED = {"probe": "SASA", "diffmean": "DiffMean", "sae": "SAELogits"}  # the methods that search nothing
_METHODS_OF = {
    "layers": ("diffmean",),
    **dict.fromkeys(("sae", "concept", "exclude", "judge"), ("auto", "sae")),
}
_USUAL_KL = 0.3
_ASSESSED_EXAMPLES = 200  # of each class, enough to measure a named method's effect

SUMMARY = "Make a control from an instruction or from examples, and show what it does."
EXAMPLES = [
    '--model ibm-granite/granite-4.0-350m --instruction "Answer in French." --out french',
    "--model gpt2 --data reviews.csv --positive happy --out happy",
    "--model gpt2 --data glad.txt glum.txt --method diffmean --out glad",
    "--model gpt2 --data emotions.jsonl --positive joy --sae my-sae --concept joy --out joy",
]


def add_options(parser: ArgumentParser) -> None:
    declare.model(parser)
    parser.set_defaults(batch_size=32)
    data = declare.examples(parser, "the label to steer toward")
    declare.option(data, "--instruction", values.text, "TEXT", "what the model should do, in place of --data")
    declare.option(
        data, "--system", values.text, "TEXT", "the system prompt that the control will be used with"
    )
    declare.prompts(
        data, "like those that the control will meet (default: the examples' own, or built-in ones)"
    )
    method = parser.add_argument_group("method, for --data")
    about = (
        "auto tries methods, blocks and strengths, and sasa lets only SASA win. The others fit on "
        "the texts as they are, and calibrate to --kl (default: auto)"
    )
    method.add_argument("--method", choices=("auto", "sasa", *_NAMED), help=about)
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
    about = f"set the strength by this KL a token from the plain model ({_USUAL_KL} for {', '.join(_NAMED)})"
    declare.option(method, "--kl", values.above_zero, "X", about)
    declare.output(parser, "DIR", "the control's folder", required=True)


def run(options: Namespace) -> None:
    _settle_method(options)
    if options.out.suffix in (".gguf", ".safetensors") and not options.out.is_dir():
        options.refuse(f"--out names a folder, and {options.out} looks like a file")
    data = _examples(options) if options.data else None
    prompts = options.prompts and _prompts(options, data)

    from steerx._support.storage import CONTROL_FILE
    from steerx.cli import record

    for name in CONTROL_FILE, record.RECORD_FILE:
        check_output(options.out / name, options)
    options.replaces = (options.out / CONTROL_FILE).exists()

    from steerx.cli.runtime import loaded, quiet_transformers

    with quiet_transformers():
        sae = options.sae and steerx.SAE.load(options.sae)
    with loaded(options) as (model, tokenizer, group):
        job = _Job(options, model, tokenizer, data, prompts)
        job.fit(sae, group)
        if not console.is_first():
            return
        job.finish()
    found, summary = inspect.described(options.out)
    shown = [job.choice.tables(), summary] if job.choice else [summary]
    samples = job.choice.samples() if job.choice else []
    console.show_result(options, {**found, "samples": samples}, "\n\n".join(shown))


def _settle_method(options: Namespace) -> None:
    if bool(options.data) == bool(options.instruction):
        options.refuse("give either --data or --instruction")
    if options.instruction:
        for name in ("method", "positive", "negative", *_METHODS_OF):
            if getattr(options, name):
                options.refuse(f"--{name} is for --data, not --instruction")
    options.method = "instruction" if options.instruction else options.method or "auto"
    for name, allowed in _METHODS_OF.items():
        if getattr(options, name) and options.method not in allowed:
            options.refuse(f"--{name} needs --method {' or '.join(allowed)}")
    uses_sae = options.method == "sae" or any((options.sae, options.concept, options.exclude, options.judge))
    if uses_sae and not (options.sae and options.concept):
        options.refuse("SAELogits needs --sae and --concept")
    if options.method in _NAMED:
        options.kl = options.kl or _USUAL_KL


def _examples(options: Namespace) -> Contrast:
    return read_examples(
        options.data,
        options.positive,
        options.negative,
        text_column=options.text_column,
        label_column=options.label_column,
        prompt_column=options.prompt_column,
        column_required=not options.prompts,
        encoding=options.encoding,
    )


def _prompts(options: Namespace, data: Contrast | None) -> list[Prompt]:
    """``--prompt-column`` must be in this file, unless it was meant for the examples."""
    column = options.prompt_column
    is_used = data and column and name_key(column) in (data.prompt_column, NO_PROMPTS)
    return read_prompts(options.prompts, column, encoding=options.encoding, column_required=not is_used)


class _Job:
    """One fit. Once there is a control, it is on disk before anything else can fail."""

    def __init__(
        self,
        options: Namespace,
        model: Any,
        tokenizer: Any,
        data: Contrast | None,
        prompts: list[Prompt] | None,
    ) -> None:
        self.options, self.model, self.tokenizer = options, model, tokenizer
        self.chat = bool(tokenizer.chat_template) and options.chat is None
        if data and not self.chat:
            data = data.as_texts()
            if data.prompts:  # the space belongs to the next word's token
                spaced = [[f" {text}" for text in texts] for texts in (data.positives, data.negatives)]
                data = replace(data, positives=spaced[0], negatives=spaced[1])
        self.data = data
        self.prompts: Any = prompts or (data and data.prompts) or None
        self.control: Any = None
        self.choice: steerx.Choice | None = None
        self.facts = {
            "method": options.method,
            "instruction": options.instruction,
            "examples": data and data.labels,
            "held_out": None,
            "kl": None,
            "choice": None,
            "finished": False,
        }

    def fit(self, sae: Any, group: Any) -> None:
        """The part that ranks share."""
        options, data, on = self.options, self.data, (self.model, self.tokenizer)
        progress = console.progress(options)
        if data is None:
            methods.stage(options, "Training a vector to imitate the instruction")
            settings = {name: getattr(options, name) for name in ("system", "chat", "seed")}
            self.control = steerx.SteeringVector.from_instruction(
                *on, options.instruction, prompts=self.prompts, progress=progress, **settings
            )
        elif options.method in _NAMED:
            reading = {"batch_size": options.batch_size, "progress": progress, "group": group}
            reading |= {"prompt_format": "chat_completion" if data.prompts and self.chat else "raw"}
            reading |= {"system": options.system}
            methods.stage(options, f"Fitting on {len(data.positives) + len(data.negatives):,} texts")
            fitted = methods.named(options, *on, data, reading, sae)
            self.control = steerx.SASA(self.model, fitted) if options.method == "probe" else fitted
            with self._drafted():
                self.facts["held_out"] = methods.held_out(options, *on, data, reading)
        else:
            self.choice = methods.chosen(options, *on, data, sae, self.prompts, group)
            self.control, self.facts["held_out"] = self.choice.control, self.choice.held_out

    def finish(self) -> None:
        from steerx.cli import record

        options = self.options
        if options.kl:
            with self._drafted():
                prompts = self.prompts or open_prompts(self.chat)[:32]
                strength, kl = methods.calibrated(options, self.model, self.tokenizer, self.control, prompts)
            self.control, self.facts["kl"] = self.control.with_strength(strength), kl
        self.facts["finished"] = True
        if self.choice is None or options.kl:
            self._save(options.out)
            record.discard_draft(options.out)
            self.choice = self._assess()
        self.facts["choice"] = self.choice and self.choice.to_dict()
        self._save(options.out)
        record.discard_draft(options.out)

    def _assess(self) -> steerx.Choice | None:
        from steerx.fitting.assessing import assess_examples, assess_instruction
        from steerx.fitting.trials import Examiner, Setting

        options, data = self.options, self.data
        methods.stage(options, "Comparing plain and steered answers")
        settings = {name: getattr(options, name) for name in ("chat", "system", "seed", "batch_size")}
        examiner = Examiner.make(self.model, self.tokenizer, **settings)
        try:
            if data is None:
                return assess_instruction(examiner, self.control, options.instruction)
            name = self.choice.winner.setting.name if self.choice else _NAMED[options.method]
            examples = examiner.examples(data.positives, data.negatives, data.prompts, _ASSESSED_EXAMPLES)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the fit has given them
                return assess_examples(examiner, Setting(name, self.control), examples, self.prompts)
        except (ValueError, RuntimeError) as error:
            console.warn(f"the control is saved, but could not be tried: {console.explain(error)}")
            return None

    @contextmanager
    def _drafted(self) -> Iterator[None]:
        """A block that the unfinished control survives. It does not take an older control's place."""
        from steerx.cli import record

        folder = self.options.out / record.DRAFT_FOLDER if self.options.replaces else self.options.out
        self._save(folder)
        try:
            yield
        except Exception as error:
            kept = f"The fit is saved in {folder} without a calibrated strength; steerx sweep finds one"
            raise RuntimeError(f"{console.explain(error).rstrip('.')}. {kept}") from error

    def _save(self, folder: Path) -> None:
        from steerx.cli import record

        if not console.is_first():
            return
        try:
            record.save(folder, self.control, self.facts)
        except OSError as error:
            spare = Path(tempfile.mkdtemp(prefix="steerx-fit-"))
            record.save(spare, self.control, self.facts)
            raise OSError(f"{console.explain(error).rstrip('.')}. The fit is saved in {spare}") from error
