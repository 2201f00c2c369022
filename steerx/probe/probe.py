"""The probe and its public methods."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from steerx._support import storage
from steerx._support.arguments import check_choice, check_count, checked_number, checked_vector
from steerx._support.limits import MAX_BATCH_SIZE
from steerx.examples.encoding import Examples, PromptFormat
from steerx.hf.identity import ModelIdentity, check_model, identify
from steerx.hf.structure import Site, text_stack
from steerx.ops import checks
from steerx.probe import files, scoring
from steerx.probe.evaluation import Evaluation, evaluate
from steerx.probe.fisher import shrunk_discriminant, toolkit_discriminant
from steerx.probe.fitting import collect_folds
from steerx.probe.topics import topic_discriminant
from steerx.text import Prompt, TemplateOptions
from steerx.text.turns import UserTurn, user_turn

Recipe = Literal["steerx", "toolkit", "topic"]
Pooling = Literal["all", "last"]

DEFAULT_SHRINKAGE = 0.7


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear read-out of the state ``h`` at ``site``: ``margin = weight . h + bias``.

    The margin is high for texts like the positive examples. `SASA` steers by it, `score` and `watch` measure
    with it, and `Control.when` gates on it.
    """

    weight: Tensor = field(repr=False)  # float32 [H]
    bias: float
    site: Site
    normalize: str = "softmax"  # the rule that SASA applies to this probe's margins by default
    identity: ModelIdentity | None = None
    log_odds_scale: float | None = None  # None when the probe is not calibrated
    prompt_format: PromptFormat = "raw"
    user_turn: UserTurn | None = field(default=None, repr=False)  # for a raw probe of a chat model
    peaks: bool = False  # whether a text's score is its highest margin, and not its last

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", checked_vector("weight", self.weight))
        object.__setattr__(self, "bias", checked_number("bias", self.bias))
        if self.log_odds_scale is not None:
            object.__setattr__(self, "log_odds_scale", checked_number("log_odds_scale", self.log_odds_scale))
        _check_site(self.site)
        if not isinstance(self.identity, ModelIdentity | None):
            raise TypeError(f"identity must be a ModelIdentity or None, got {self.identity!r}")
        checks.normalization(self.normalize)
        checks.flag("peaks", self.peaks)
        check_choice("prompt_format", self.prompt_format, PromptFormat)

    @classmethod
    def fit(
        cls,
        model: Any,
        tokenizer: Any,
        positives: Iterable[Prompt],
        negatives: Iterable[Prompt],
        *,
        prompts: str | Iterable[Prompt] | None = None,
        system: str | None = None,
        template_options: TemplateOptions = None,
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

        It needs about five float64 matrices of ``H x H``, which is 0.7 GB at a width of 4,096. They are on
        the model's GPU if that is a CUDA device. The model and the tokenizer are not changed, and no pad
        token is needed.

        With the class means ``mu+`` and ``mu-``, the pooled covariance ``S``, each feature's variance ``D``
        and the shrinkage ``s``, the weight's direction is

            ((1 - s) S + s D)^-1 (mu+ - mu-)          recipe "steerx"
            (S + 1e-6 trace(S) / H)^-1 (mu+ - mu-)    recipe "toolkit"

        The default recipe gives the weight a length of 0.12 in standardised features, so that one ``beta``
        means about the same for any model and amount of data. Margin 0 lies midway between the means,
        corrected for a smaller class's overfit. A few dozen noisy texts may not steer at all; a small set
        works if its classes differ in one way only.

        - An attention sink is never learnt from, since one such state would outweigh all the rest. That is
          position 0, or any state over five times the usual length.
        - A repeated text counts once, also in another case or spacing, except in the recipe "toolkit".
        - A text that begins with its own BOS gets no second one. A text of one token gets a BOS in front, or
          an EOS if the tokenizer has no BOS.
        - Blank texts, and texts that are cut to their first token and their newest ones, are counted in a
          warning.
        - Identical classes, a class of fewer than two texts, and NaN or infinite states raise ValueError.

        Args:
            positives, negatives: Any iterables of at least two texts or conversations. Blank and repeated
                ones are skipped. Of a conversation, the last message is learnt from, and the rest is context.
            prompts: One prompt for each pair of a positive and a negative, or one str for all texts.
                A prompt is context: only the states of the text after it are learnt from.
            system, template_options: As for `steerx.complete`. With either, or with conversations, the chat
                template is used: texts are answers if there are ``prompts``, and else the user's turns.
            prompt_format: "raw" reads prompt + text; "chat_completion" reads the text as the answer to
                the prompt; "chat_prompt" reads the text as the user's turn.
            recipe: "toolkit" is the steerability toolkit's fit: last token, no shrinkage, unit length.
                "topic" is for `Control.when`: it tells from a few examples whether a text touches a topic
                anywhere, and chooses its own site. It takes at most 10,000 texts.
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
            system,
            template_options,
        ).resolved(tokenizer)
        shrinkage, positions = _resolve_recipe(recipe, shrinkage, positions)
        if site is not None:
            _check_site(site)
        normalize = "softmax" if recipe == "toolkit" else "center"
        if recipe == "topic":
            site, found = topic_discriminant(model, tokenizer, examples, site)
        else:
            site = site or Site("block_output", len(text_stack(model).blocks) - 1)
            own = recipe == "steerx"
            folds = collect_folds(model, tokenizer, examples, site, positions == "all", distinct=own)
            found = (
                shrunk_discriminant(folds, shrinkage) if own else toolkit_discriminant(folds[0] + folds[1])
            )
        weight, bias, log_odds_scale = found
        turn = user_turn(tokenizer) if examples.prompt_format == "raw" else None
        return cls(
            weight.cpu(),
            bias,
            site,
            normalize,
            identify(model),
            log_odds_scale,
            examples.prompt_format,
            turn,
            recipe == "topic",
        )

    def score(
        self,
        model: Any,
        tokenizer: Any,
        texts: Iterable[Prompt],
        *,
        positions: scoring.ScoredPositions | None = None,
        prompt: Prompt | None = None,
        system: str | None = None,
        template_options: TemplateOptions = None,
        batch_size: int = 16,
        allow_transfer: bool = False,
    ) -> Tensor:
        """``[n]``: the probability that each text or conversation is of the positive class.

        Each is read as the probe's examples were. So a probe of raw texts reads a conversation's last message
        alone, and any other reads it after the earlier ones.

        Args:
            positions: Which tokens of the text, or of the last message, to read: "last", "all", an index, a
                list or a slice. Their margins are averaged. By default the last, or the highest for
                the recipe "topic".
            prompt: What the texts follow, or answer.
        """
        self._check_reading(model, batch_size, allow_transfer)
        examples = scoring.encoded(self, model, tokenizer, texts, prompt, system, template_options)
        return self.log_odds(scoring.pooled_margins(self, model, examples, positions, batch_size)).sigmoid()

    def score_ids(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        tokenizer: Any = None,
        batch_size: int = 16,
        allow_transfer: bool = False,
    ) -> Tensor:
        """`score` for prompts ``[n, T]`` that are tokenised, with a chat template or without, and padded.

        A probe of raw texts finds the user's last message in them. It needs ``tokenizer`` for that only if it
        comes from an older file.
        """
        self._check_reading(model, batch_size, allow_transfer)
        turn = self.user_turn
        if tokenizer is not None and self.prompt_format == "raw":
            turn = user_turn(tokenizer)
        examples = scoring.from_ids(model, input_ids, attention_mask, turn)
        return self.log_odds(scoring.pooled_margins(self, model, examples, None, batch_size)).sigmoid()

    def watch(
        self,
        model: Any,
        tokenizer: Any,
        text: Prompt,
        *,
        prompt: Prompt | None = None,
        system: str | None = None,
        template_options: TemplateOptions = None,
        allow_transfer: bool = False,
    ) -> Tensor:
        """``[T]``: the probability of the positive class after each token that the model reads.

        A conversation is read whole, in the chat template. Attention sinks, such as position 0, get 0.5.
        `steerx.explain` shows the same beside the tokens. The other arguments are those of `score`.
        """
        self._check_reading(model, 1, allow_transfer)
        examples = scoring.encoded(self, model, tokenizer, [text], prompt, system, template_options, True)
        return scoring.token_probabilities(self, model, examples[0])

    def _check_reading(self, model: Any, batch_size: int, allow_transfer: bool) -> None:
        check_count("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        self.check_model(model, allow_transfer)
        self.log_odds(self.weight[:0])  # refuses a probe that is not calibrated

    def evaluate(
        self,
        model: Any,
        tokenizer: Any,
        positives: Iterable[Prompt],
        negatives: Iterable[Prompt],
        *,
        prompts: str | Iterable[Prompt] | None = None,
        system: str | None = None,
        template_options: TemplateOptions = None,
        prompt_format: PromptFormat | None = None,
        max_examples: int | None = None,
        max_length: int = 1024,
        batch_size: int = 16,
        progress: bool | None = None,
        group: Any = None,
        allow_transfer: bool = False,
    ) -> Evaluation:
        """Give each text's margin, as `score` reads it. Arguments are as for `fit`.

        The result has ``accuracy``, ``f1``, ``positive_scores`` and ``negative_scores``. A margin of at least
        0 counts as positive. ``prompt_format`` is by default the fit's. A blank text is an error.
        """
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
            system,
            template_options,
        )
        return evaluate(model, tokenizer, examples, self.site, self.margins, self.peaks)

    def margins(self, states: Tensor) -> Tensor:
        """The float32 margins ``[...]`` of states ``[..., H]``."""
        checks.dense("states", states)
        if states.shape[-1:] != self.weight.shape:
            raise ValueError(f"states must have shape [..., {len(self.weight)}], got {list(states.shape)}")
        # Not a matrix product, which autocast would round to half precision.
        return (states.float() * self.weight.to(states.device)).sum(dim=-1) + self.bias

    def log_odds(self, margins: Tensor) -> Tensor:
        """The calibrated log-odds of the positive class, if both are equally likely beforehand.

        The fit deals the examples into two halves, fits on each and calibrates on the other. With few
        examples the probabilities therefore stay near one half.
        """
        checks.dense("margins", margins)
        if self.log_odds_scale is None:
            raise ValueError("this probe is not calibrated: only Probe.fit's default recipe gives log-odds")
        return margins.float() * self.log_odds_scale

    def check_model(self, model: Any, allow_transfer: bool = False) -> None:
        """Raise ValueError if the probe was made for another model.

        A probe, like every control, records its model's type, depth and a few hundred of its weights.

        - The same weights are accepted in another dtype or folder, offloaded, tensor-parallel, compiled, with
          a LoRA adapter or with resized embeddings.
        - Of a quantised model, the matrices that are not quantised are compared.
        - Other weights, such as a base model's chat version, need ``allow_transfer``.
        - Another width, or too few blocks, is always an error.
        """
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
        """Read a saved probe, or a steerability directory, .probe file or .pt file. No code in it is run.

        The toolkit's probes get ``normalize="softmax"`` and no log-odds. Those with mean pooling or several
        layers are refused.

        - A directory with probe.json and probe.safetensors reads the input or output of the recorded block,
          and is checked against a model's type, width and depth.
        - A .probe file (JSON with ``direction`` and ``midpoint``) and a .pt file (a dict with ``wv`` and
          ``mu_mu``) read the state after the final norm, and are checked by width alone.
        """
        with storage.reading(path, files.KIND):
            return cls(**files.read_fields(Path(path)))


def _resolve_recipe(
    recipe: Recipe, shrinkage: float | None, positions: Pooling | None
) -> tuple[float, Pooling]:
    check_choice("recipe", recipe, Recipe)
    if recipe != "steerx":
        fixed: Pooling = "last" if recipe == "toolkit" else "all"
        if shrinkage is not None or positions not in (None, fixed):
            raise ValueError(f"recipe {recipe!r} fixes shrinkage and positions; leave both out")
        return 0.0, fixed
    shrinkage = DEFAULT_SHRINKAGE if shrinkage is None else checked_number("shrinkage", shrinkage)
    if not 0 <= shrinkage <= 1:
        raise ValueError(f"shrinkage must be between 0 and 1, got {shrinkage}")
    positions = "all" if positions is None else positions
    check_choice("positions", positions, Pooling)
    return shrinkage, positions


def _check_site(site: object) -> None:
    if not isinstance(site, Site):
        raise TypeError(f"site must be a Site, such as Site('block_output', 8), got {site!r}")
