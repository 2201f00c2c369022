"""A scorer inside a control's file: where its model is, a digest of it, and what is read from it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from steerx._support.folders import pinned
from steerx._support.storage import check_fields
from steerx.hf import weights
from steerx.hf.generators import generator_device
from steerx.hf.identity import difference, identify
from steerx.hf.loading import load_pretrained
from steerx.hf.structure import text_stack
from steerx.probe import Probe
from steerx.scorers.classifiers import load_classifier
from steerx.scorers.prefix_scorer import PrefixScorer
from steerx.scorers.scorer import Scorer
from steerx.scorers.text_model import SAMPLE

_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}


@dataclass(frozen=True)
class SavedScorer:
    """A function has only the first two fields."""

    label: str | int
    returns: str | None
    name: str | None = None  # a hub id or a folder
    relative: str | None = None  # in files of steerx 0.1, whose name is absolute: the way from the control
    dtype: str | None = None
    digest: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)


def record(scorer: Scorer) -> SavedScorer:
    """What a control's file keeps of ``scorer``."""
    readout, model = scorer.readout, scorer.model
    if model is None:
        return SavedScorer(scorer.label, None if readout.assumed else readout.returns)
    dtype = str(model.model.dtype).removeprefix("torch.")
    return SavedScorer(scorer.label, readout.returns, pinned(model.name), None, dtype, digest(scorer))


def restore(
    saved: SavedScorer,
    probe: Probe | None,
    folder: Path,
    generator: tuple[Any, Any],
    given: Any,
    allow_transfer: bool,
) -> Scorer:
    """The saved scorer, from ``given`` or else from its name. With a ``probe`` it is a `PrefixScorer`."""

    def build(source: Any) -> Scorer:
        if isinstance(source, str | os.PathLike):
            dtype = _DTYPES.get(saved.dtype or "", "auto")
            model, tokenizer = (
                load_classifier(source, None, dtype=dtype)
                if probe is None
                else load_pretrained(AutoModelForCausalLM, source, "language model", dtype=dtype)
            )
            source = model.to(generator_device(generator[0])), tokenizer
        if probe is not None and isinstance(source, tuple | list) and len(source) == 2:
            source = PrefixScorer(source[0], source[1], probe, allow_transfer=True)  # the digest is stricter
        returns: Any = saved.returns
        return Scorer(source, saved.label, returns=returns)

    # A prefix scorer may read the generating model itself, which is then not loaded twice.
    own = probe and probe.identity and not difference(probe.identity, identify(generator[0]))
    if given is None and own and digest(scorer := build(generator)) == saved.digest:
        return scorer
    source = _find(saved, folder) if given is None else given
    scorer = source if isinstance(source, Scorer) else build(source)
    if scorer is source:
        reads = scorer.label, scorer.readout.returns
        if reads != (saved.label, saved.returns or "score"):
            raise ValueError(
                f"its scorer had label={saved.label!r} and returns={saved.returns or 'score'!r}, but the "
                f"Scorer given has {reads[0]!r} and {reads[1]!r}"
            )
    # allow_transfer alone is about the generating model: it must not let a name stand for other weights.
    swapped = allow_transfer and given is not None
    if saved.digest is not None and not swapped and digest(scorer) != saved.digest:
        raise ValueError(
            f"{source if given is None else 'the scorer given'} is not the scorer that it was saved with: "
            "their weights, labels or tokenizers differ. Pass that one as scorer=, or another with "
            "allow_transfer=True"
        )
    return scorer


def digest(scorer: Scorer) -> str | None:
    """A hash of every weight, the labels and what the tokenizer does. A function has none."""
    text_model = scorer.model
    if text_model is None:
        return None
    model, tokenizer = text_model.model, text_model.tokenizer
    read = weights.weights_of(model)
    if isinstance(text_model, PrefixScorer):
        read = chain(weights.weights_of(text_stack(model).decoder), [text_model.probe.weight])
    reading = [tokenizer.encode(SAMPLE), len(tokenizer), tokenizer.chat_template, text_model.limit]
    return weights.digest(read, scorer.labels, reading, model.config.get_text_config().pad_token_id)


def _find(saved: SavedScorer, folder: Path) -> str:
    if saved.name is None:
        what = "a Python function" if saved.digest is None else "a model without a name"
        raise ValueError(f"its scorer is {what}, which a file cannot hold; pass it to steerx.load as scorer=")
    if saved.relative is None and not os.path.isabs(saved.name):
        return saved.name
    places = dict.fromkeys([os.path.normpath(folder / (saved.relative or saved.name)), saved.name])
    for place in places:
        if os.path.isdir(place):
            return place
    raise FileNotFoundError(
        f"the control's scorer is no longer in {' or '.join(places)}; "
        "pass its folder to steerx.load as scorer="
    )
