"""The probe and its public methods."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from steerx._support import storage
from steerx._support.arguments import check_choice, checked_number, checked_vector
from steerx.examples.encoding import Examples, PromptFormat
from steerx.hf.identity import ModelIdentity, check_model, identify
from steerx.hf.structure import Site, text_stack
from steerx.ops import checks
from steerx.probe import files
from steerx.probe.evaluation import Evaluation, evaluate
from steerx.probe.fisher import shrunk_discriminant, toolkit_discriminant
from steerx.probe.fitting import collect_folds

Recipe = Literal["steerx", "toolkit"]
Pooling = Literal["all", "last"]

DEFAULT_SHRINKAGE = 0.7


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear read-out of the state ``h`` at ``site``: ``margin = weight . h + bias``."""

    weight: Tensor = field(repr=False)  # float32 [H]
    bias: float
    site: Site
    normalize: str = "softmax"  # the rule that SASA applies to this probe's margins by default
    identity: ModelIdentity | None = None
    log_odds_scale: float | None = None  # None when the probe is not calibrated
    prompt_format: PromptFormat = "raw"

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", checked_vector("weight", self.weight))
        object.__setattr__(self, "bias", checked_number("bias", self.bias))
        if self.log_odds_scale is not None:
            object.__setattr__(self, "log_odds_scale", checked_number("log_odds_scale", self.log_odds_scale))
        _check_site(self.site)
        if not isinstance(self.identity, ModelIdentity | None):
            raise TypeError(f"identity must be a ModelIdentity or None, got {self.identity!r}")
        checks.normalization(self.normalize)
        check_choice("prompt_format", self.prompt_format, PromptFormat)

    @classmethod
    def fit(
        cls,
        model: Any,
        tokenizer: Any,
        positives: Iterable[str],
        negatives: Iterable[str],
        *,
        prompts: str | Iterable[str] | None = None,
        prompt_format: PromptFormat = "raw",
        recipe: Recipe = "steerx",
        shrinkage: float | None = None,
        positions: Pooling | None = None,
        site: Site | None = None,
        max_examples: int | None = None,
        max_length: int = 1024,
        batch_size: int = 16,
        progress: bool | None = None,
        group: Any = None,
    ) -> Probe:
        """Fit a Fisher discriminant in one pass over the texts, in memory that does not grow with them.

        Args:
            positives, negatives: Any iterables of at least two texts. Blank texts are skipped.
            prompts: One prompt for each pair of a positive and a negative, or one str for all texts.
                A prompt is context: only the states of the text after it are learnt from.
            prompt_format: "raw" reads prompt + text; "chat_completion" reads the text as the answer to
                the prompt; "chat_prompt" reads the text as the user's turn.
            recipe: "toolkit" is the steerability toolkit's fit: last token, no shrinkage, unit length.
            shrinkage: From 0, the full covariance, to 1, its diagonal alone. 0.7 by default.
            positions: "all", the default, learns from every prefix of a text; "last" from the whole text.
            site: Where the states are read. By default the last block's output, before the final norm.
            max_examples: Read only the first so many texts of each class.
            max_length: A text with more tokens than this, or than the model allows, loses its oldest.
            progress: Whether to show a progress bar. By default on a terminal or in a notebook.
            group: A torch.distributed process group. Each of its ranks passes the same arguments, runs the
                model on its share of the texts, and gets the same probe.
        """
        examples = Examples(
            positives,
            negatives,
            prompts,
            prompt_format,
            max_examples,
            max_length,
            batch_size,
            progress,
            group,
        )
        shrinkage, positions = _resolve_recipe(recipe, shrinkage, positions)
        if site is None:
            site = Site("block_output", len(text_stack(model).blocks) - 1)
        _check_site(site)
        folds = collect_folds(model, tokenizer, examples, site, every_prefix=positions == "all")
        if recipe == "toolkit":
            normalize, found = "softmax", toolkit_discriminant(folds[0] + folds[1])
        else:
            normalize, found = "center", shrunk_discriminant(folds, shrinkage)
        weight, bias, log_odds_scale = found
        return cls(weight.cpu(), bias, site, normalize, identify(model), log_odds_scale, prompt_format)

    def evaluate(
        self,
        model: Any,
        tokenizer: Any,
        positives: Iterable[str],
        negatives: Iterable[str],
        *,
        prompts: str | Iterable[str] | None = None,
        prompt_format: PromptFormat | None = None,
        max_examples: int | None = None,
        max_length: int = 1024,
        batch_size: int = 16,
        progress: bool | None = None,
        group: Any = None,
        allow_transfer: bool = False,
    ) -> Evaluation:
        """Score each text at its last token. Arguments are as for `fit`; the format is the probe's own."""
        self.check_model(model, allow_transfer)
        prompt_format = self.prompt_format if prompt_format is None else prompt_format
        examples = Examples(
            positives,
            negatives,
            prompts,
            prompt_format,
            max_examples,
            max_length,
            batch_size,
            progress,
            group,
        )
        return evaluate(model, tokenizer, examples, self.site, self.margins)

    def margins(self, states: Tensor) -> Tensor:
        """The float32 margins ``[...]`` of states ``[..., H]``."""
        checks.dense("states", states)
        if states.shape[-1:] != self.weight.shape:
            raise ValueError(f"states must have shape [..., {len(self.weight)}], got {list(states.shape)}")
        # Not a matrix product, which autocast would round to half precision.
        return (states.float() * self.weight.to(states.device)).sum(dim=-1) + self.bias

    def log_odds(self, margins: Tensor) -> Tensor:
        """The calibrated log-odds of the positive class, if both are equally likely beforehand."""
        checks.dense("margins", margins)
        if self.log_odds_scale is None:
            raise ValueError("this probe is not calibrated: only Probe.fit's default recipe gives log-odds")
        return margins.float() * self.log_odds_scale

    def check_model(self, model: Any, allow_transfer: bool = False) -> None:
        """Raise ValueError if the probe was made for another model."""
        check_model(
            model,
            self.identity,
            what="probe",
            width=len(self.weight),
            sites=[self.site],
            allow_transfer=allow_transfer,
        )

    def save(self, path: storage.StrPath) -> None:
        """Write one safetensors file at exactly ``path``, atomically."""
        storage.save(path, files.KIND, files.FORMAT_VERSION, {"weight": self.weight}, files.settings_of(self))

    @classmethod
    def load(cls, path: storage.StrPath) -> Probe:
        """Read a saved probe, or a steerability directory, .probe file or .pt file. No code in it is run."""
        with storage.reading(path, files.KIND):
            return cls(**files.read_fields(Path(path)))


def _resolve_recipe(
    recipe: Recipe, shrinkage: float | None, positions: Pooling | None
) -> tuple[float, Pooling]:
    check_choice("recipe", recipe, Recipe)
    if recipe == "toolkit":
        if shrinkage is not None or positions not in (None, "last"):
            raise ValueError("recipe 'toolkit' fixes shrinkage and positions; leave both out")
        return 0.0, "last"
    shrinkage = DEFAULT_SHRINKAGE if shrinkage is None else checked_number("shrinkage", shrinkage)
    if not 0 <= shrinkage <= 1:
        raise ValueError(f"shrinkage must be between 0 and 1, got {shrinkage}")
    positions = "all" if positions is None else positions
    check_choice("positions", positions, Pooling)
    return shrinkage, positions


def _check_site(site: object) -> None:
    if not isinstance(site, Site):
        raise TypeError(f"site must be a Site, such as Site('block_output', 8), got {site!r}")
