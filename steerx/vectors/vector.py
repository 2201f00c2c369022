"""The steering vector and its public methods."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from steerx._support import storage
from steerx._support.arguments import check_choice, check_count, checked_number, checked_vector, is_text_list
from steerx.controls import Call, Control, State, Target
from steerx.examples.encoding import Examples, PromptFormat
from steerx.hf.identity import ModelIdentity, check_model, difference, identify, summary_of
from steerx.hf.structure import Site
from steerx.hooks.steering import Edit, Positions, checked_positions
from steerx.lens import logit_lens
from steerx.probe import probe
from steerx.text import Prompt, TemplateOptions
from steerx.vectors import files, hooks, modes
from steerx.vectors.capping import thresholds
from steerx.vectors.composition import Component, Dropped
from steerx.vectors.fitting import Layers, difference_in_means, resolve_layers
from steerx.vectors.modes import Mode, Threshold


@dataclass(frozen=True, eq=False, repr=False)
class SteeringVector(Control):
    """Directions to add to the outputs of a model's blocks, which count from zero.

    ``SteeringVector({8: tensor})`` makes one of your own. The last block's output is before the final norm.
    Edits are computed in float32, or in float64 on such a model. Where a block carries several residual
    streams, as in Gemma 3n and DeepSeek V4, fits read their mean and a vector acts on each.

    ``2 * a``, ``a / 2`` and ``-a`` scale the directions. ``a + b``, ``a - b`` and ``sum(vectors)`` steer at
    strength 1 as the parts do at their own strengths, and have no ``composition``. Only vectors in mode "add"
    can be scaled or added, and the parts of a sum must agree in width, positions and model.
    ``SteeringVector(vector.directions)`` is the same vector for no model in particular.
    """

    kind = files.KIND
    format_version = files.FORMAT_VERSION

    directions: Mapping[int, Tensor]  # {block: float32 [H]}
    identity: ModelIdentity | None = None
    composition: Sequence[Component] = ()  # the SAE latents that it is made of, if any
    dropped: Sequence[Dropped] = ()
    strength: float = 1.0  # what multiplies the directions
    mode: Mode = "add"  # this and the next two are described in `apply`
    positions: Positions = "all"
    threshold: Threshold = None

    def __post_init__(self) -> None:
        if not isinstance(self.identity, ModelIdentity | None):
            raise TypeError(f"identity must be a ModelIdentity or None, got {self.identity!r}")
        vars(self).update(
            directions=_directions(self.directions),
            composition=_rows("composition", self.composition, Component),
            dropped=_rows("dropped", self.dropped, Dropped),
            strength=checked_number("strength", self.strength),
            positions=checked_positions(self.positions),
        )
        vars(self).update(
            threshold=modes.checked_threshold(self.mode, self.threshold, self.directions),
            # Older releases would ignore the options, so only a vector that has none is theirs to read.
            format_version=files.FORMAT_VERSION if self.options else 1,
        )

    @classmethod
    def fit(
        cls,
        model: Any,
        tokenizer: Any,
        positives: Iterable[Prompt],
        negatives: Iterable[Prompt],
        layers: Layers = None,
        *,
        prompts: str | Iterable[Prompt] | None = None,
        system: str | None = None,
        template_options: TemplateOptions = None,
        prompt_format: PromptFormat = "raw",
        positions: probe.Pooling = "all",
        max_examples: int | None = None,
        max_length: int = 1024,
        batch_size: int = 16,
        progress: bool | None = None,
        group: Any = None,
    ) -> SteeringVector:
        """The positives' mean state less the negatives', at unit length, in one pass over the texts.

        Its ``strength`` is one that steers, judged from how widely those texts' states are spread.

        Args:
            layers: A block, several, or "all". Negative ones count from the end. By default the middle one.
            positions: "all" averages over every token of the texts, "last" over each text's last.

        The other arguments are those of `Probe.fit`.
        """
        check_choice("positions", positions, probe.Pooling)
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
        blocks = resolve_layers(model, layers)
        directions, strength = difference_in_means(model, tokenizer, examples, blocks, positions == "all")
        return cls(directions, identify(model), strength=strength)

    @classmethod
    def from_instruction(
        cls,
        model: Any,
        tokenizer: Any,
        instruction: str,
        *,
        prompts: Iterable[Prompt] | None = None,
        system: str | None = None,
        chat: bool | None = None,
        template_options: TemplateOptions = None,
        max_new_tokens: int = 40,
        steps: int | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> SteeringVector:
        """A direction for every block that, at strength 1, makes the model answer as if it had been told.

        The model answers some prompts with the instruction, and the directions are trained to give those
        answers without it. The model's weights, gradients and mode, and the global random state, are left
        as they were. It may be quantised, if gradients can pass through its layers. A float32 model on a
        CPU with bfloat16 instructions computes in bfloat16, for which it takes half as much memory again.

        It warns with `IgnoredInstructionWarning` if the instruction hardly changes the model's answers,
        or makes it refuse. It cannot tell whether a change is the one that was meant.

        Args:
            prompts: texts or conversations like those that the vector will meet. Built-in ones are added
                to fewer than 32, and of more than 128 a sample is used.
            system: the system prompt with which the vector will be used. It is not imitated.
            chat: whether to use the chat template. By default, if the tokenizer has one.
            template_options: the chat template's variables. By default a reasoning model's thinking is off.
            max_new_tokens: how much of each answer is imitated.
            steps: of training. By default enough for three passes over the answers.
            progress: whether to show bars. By default on a terminal or in a notebook.
        """
        # By name, because training builds on generation, which builds on vectors.
        train = resolve_name("steerx.fitting.instruction:from_instruction")
        vector: SteeringVector = train(
            model,
            tokenizer,
            instruction,
            prompts=prompts,
            system=system,
            chat=chat,
            template_options=template_options,
            max_new_tokens=max_new_tokens,
            steps=steps,
            seed=seed,
            progress=progress,
        )
        return vector

    @property
    def width(self) -> int:
        return len(next(iter(self.directions.values())))

    def with_options(
        self, *, mode: Mode | None = None, positions: Positions | None = None, threshold: Threshold = None
    ) -> SteeringVector:
        """A copy that carries these options of `apply`. They then act under ``control=`` too, and are saved.

        Strength means something else in each mode, so a copy in another mode has strength 1.
        """
        vector = (
            self if mode in (None, self.mode) else replace(self, mode="add", threshold=None, strength=1.0)
        )
        return replace(
            vector,
            mode=self.mode if mode is None else mode,
            positions=self.positions if positions is None else positions,
            threshold=vector.threshold if threshold is None else threshold,
        )

    def capped(
        self,
        model: Any,
        tokenizer: Any,
        texts: Iterable[Prompt],
        percentile: float = 75,
        *,
        max_length: int = 1024,
        batch_size: int = 16,
        progress: bool | None = None,
        allow_transfer: bool = False,
    ) -> SteeringVector:
        """A copy in mode "cap", which keeps states from going further along it than ordinary text does.

        Args:
            texts: ordinary texts, or conversations, of which the last message is read.
            percentile: of their tokens' projections. It is each block's threshold; lower caps more.
        """
        self.check_model(model, allow_transfer)
        if not is_text_list(texts):
            raise TypeError(f"texts must be a list of texts or conversations, got {type(texts).__name__}")
        examples = Examples(texts, (), None, "raw", None, max_length, batch_size, progress)
        threshold = thresholds(model, tokenizer, examples, self.directions, percentile)
        return self.with_options(mode="cap", threshold=threshold)

    def attach(self, call: Call, strength: Tensor) -> None:
        call.check(self.identity, "vector", self.width, self._sites())
        call.edit(self._edits(strength), strength, self.positions)

    def _edits(self, strength: Tensor) -> list[Edit]:
        modes.check_strength(self.mode, strength)
        return modes.edits_of(self.directions, self.mode, self.threshold)

    @property
    def options(self) -> dict[str, Any]:
        """Those of ``mode``, ``positions`` and ``threshold`` that differ from a plain vector's."""
        plain = {"mode": "add", "positions": "all", "threshold": None}
        return {name: getattr(self, name) for name, usual in plain.items() if getattr(self, name) != usual}

    def _sites(self) -> list[Site]:
        return [Site("block_output", block) for block in self.directions]

    def apply(
        self,
        model: Any,
        strength: hooks.Strength | None = None,
        *,
        positions: Positions | None = None,
        mode: Mode | None = None,
        threshold: Threshold = None,
        prompt_length: hooks.PromptLength = None,
        this_thread: bool | None = None,
        allow_transfer: bool = False,
    ) -> AbstractContextManager[None]:
        """Steer the model inside a ``with`` block. Blocks nest, and the outer one acts first.

        ``positions``, ``mode`` and ``threshold`` are by default the vector's own.

        It is for code that cannot take ``control=``, such as a pipeline or a plain forward. With ``u`` the
        direction at unit length, a state ``h`` becomes

            h + strength * direction                        mode "add"
            h - strength * (h . u) * u                      mode "project_out"
            h - strength * max(h . u - threshold, 0) * u    mode "cap"

        A strength for each prompt follows that prompt's beams, return sequences and candidates. ``positions``
        give the same result with or without a cache, and under beams, assisted decoding and chunked prefill.
        A processor that is called by hand takes its first call's ids for the prompt, and a plain forward that
        continues a cache takes the cache for it. In ``generate``, a ``prompt_length`` may be shorter than the
        prompt, but not longer.

        - The hooks are removed when the block ends, also by an exception. Other hooks and
          ``output_hidden_states`` see the edited states, and a processor's candidates count as response.
        - A worker thread that was running before the block began is another caller. An asyncio task that the
          block creates is steered until the block ends. A block warns if it ends without having run the model
          or started a thread.
        - A copy of the model that is made inside the block is not steered. A cache that you pass in keeps the
          steering, or the lack of it, that it was filled under.
        - A compiled model runs eagerly while a block is open. If your own function around it is compiled with
          ``fullgraph=True``, torch raises.
        - Fits, packed sequences and hooks that gradient checkpointing reruns take only ``positions="all"``
          and one strength; anything else raises ValueError. Call ``backward`` inside the block.
        - ValueError is raised if the model skips a steered block, or generates from scores that have
          overflowed to NaN.

        Args:
            strength: A number, or one for each prompt. By default the vector's own.
            positions: "all", "prompt" or "response"; the prompt's last position is in both parts. Or tokens'
                indices: from 0 up at a text's first token, and from -1 down at its prompt's last.
            mode: "add" adds ``strength * direction``. "project_out" removes the state's part along the
                direction, whatever its length and sign, and "cap" what that part has above ``threshold``.
                ``strength`` is then the share that is removed, from 0 to 1, and 1 by default.
            threshold: A number, or ``{block: number}``. `capped` measures it.
            prompt_length: How many columns of the input are the prompt, left padding included: a number, or
                one for each prompt. By default generate's prompt, or all of a plain forward's input.
            this_thread: Whom to steer. By default the code in the block, with the threads and pool jobs that
                it starts, until they end. True leaves those out, and False adds every other caller.
            allow_transfer: Accept a vector that was made for another model of the same width.
        """
        vector = self.with_options(mode=mode, positions=positions, threshold=threshold)
        self.check_model(model, allow_transfer)
        strength = hooks.checked_strength(vector.strength if strength is None else strength)
        return hooks.apply_edits(
            model,
            vector._edits(strength),
            strength,
            positions=vector.positions,
            prompt_length=prompt_length,
            this_thread=this_thread,
        )

    def top_tokens(
        self, model: Any, tokenizer: Any, top_k: int = 10, *, allow_transfer: bool = False
    ) -> dict[int, list[tuple[str, float]]]:
        """The tokens that each block's direction promotes most, with their logits under the logit lens.

        A negative ``strength`` turns the directions round, as it does in `apply`.
        """
        self.check_model(model, allow_transfer)
        directions = torch.stack([*self.directions.values()])
        top = logit_lens(model, tokenizer, -directions if self.strength < 0 else directions, top_k)
        rows = zip(self.directions, top.tokens, top.logits.tolist(), strict=True)
        return {block: list(zip(tokens, logits, strict=True)) for block, tokens, logits in rows}

    def check_model(self, model: Any, allow_transfer: bool = False) -> None:
        """Raise ValueError if the vector was made for another model."""
        sites = self._sites()
        check_model(
            model, self.identity, what="vector", width=self.width, sites=sites, allow_transfer=allow_transfer
        )

    def save(self, path: storage.StrPath, strength: float | None = None) -> None:
        """Write one file at exactly ``path``, atomically: safetensors, or GGUF if it ends in .gguf.

        A folder gets the file control.safetensors.
        ``strength`` is saved in place of the vector's own. GGUF holds the directions multiplied by it.
        """
        vector = self if strength is None else self.with_strength(strength)
        if Path(storage.control_file(path, create=True)).suffix.lower() == ".gguf":
            files.write_gguf(path, vector)
        else:
            Control.save(vector, path)

    def state(self, folder: Path) -> State:
        return files.state_of(self)

    @classmethod
    def foreign_state(cls, path: Path) -> State:
        return files.state_of(cls(**files.read_fields(path)))

    @classmethod
    def restore(cls, state: State, target: Target) -> SteeringVector:
        target.check_extras()
        vector = cls(**files.fields_of(state))
        vector.check_model(target.model, target.allow_transfer)
        return replace(vector, identity=identify(target.model)) if target.allow_transfer else vector

    @classmethod
    def summary(cls, state: State) -> dict[str, Any]:
        vector = cls(**files.fields_of(state))
        settings = {"strength": vector.strength, "blocks": list(vector.directions), "width": vector.width}
        settings |= files.options_of(vector)
        latents = {
            name: [{**asdict(row), "tokens": list(row.tokens)} for row in getattr(vector, name)]
            for name in ("composition", "dropped")
        }
        return {"settings": settings, "model": summary_of(vector.identity), **latents}

    @classmethod
    def load(cls, path: storage.StrPath) -> SteeringVector:
        """Read a saved vector or a llama.cpp control vector. No code in the file is run."""
        with storage.reading(path, files.KIND):
            return cls(**files.read_fields(path))

    def __add__(self, other: SteeringVector) -> SteeringVector:
        """The vector that, at strength 1, steers as both do at their own strengths."""
        if not isinstance(other, SteeringVector):
            return NotImplemented
        if self.width != other.width:
            raise ValueError(f"cannot combine vectors of widths {self.width} and {other.width}")
        if self.positions != other.positions or {self.mode, other.mode} != {"add"}:
            raise ValueError(
                "only vectors in mode 'add', at the same positions, have a sum; pass them as control=[a, b]"
            )
        total: dict[int, Any] = {}
        for vector in (self, other):
            for block, direction in vector.directions.items():
                total[block] = total.get(block, 0) + vector.strength * direction
        return SteeringVector(
            total, _common_identity(self.identity, other.identity), positions=self.positions
        )

    def __radd__(self, other: int) -> SteeringVector:
        return self if type(other) is int and other == 0 else NotImplemented  # where sum() starts

    def __sub__(self, other: SteeringVector) -> SteeringVector:
        return self + -other if isinstance(other, SteeringVector) else NotImplemented

    def __mul__(self, factor: float) -> SteeringVector:
        if not isinstance(factor, Real | Tensor):
            return NotImplemented
        if self.mode != "add":
            raise ValueError(
                f"a vector in mode {self.mode!r} cannot be scaled or negated; use with_strength for its share"
            )
        scale = checked_number("factor", factor)
        return replace(
            self,
            directions={block: scale * direction for block, direction in self.directions.items()},
            composition=[replace(row, weight=scale * row.weight) for row in self.composition],
        )

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> SteeringVector:
        return self * (1 / checked_number("divisor", divisor))

    def __neg__(self) -> SteeringVector:
        return self * -1

    def __repr__(self) -> str:
        facts = [f"blocks={list(self.directions)}", f"width={self.width}", f"strength={self.strength:g}"]
        facts += [f"{name}={value!r}" for name, value in self.options.items()]
        facts += [f"latents={[row.latent for row in self.composition]}"] if self.composition else []
        facts += [f"for {self.identity}"] if self.identity else []
        return f"SteeringVector({', '.join(facts)})"


def _directions(directions: Mapping[int, Tensor]) -> dict[int, Tensor]:
    if not isinstance(directions, Mapping):
        raise TypeError(f"directions must be a dict from blocks to tensors, got {type(directions).__name__}")
    for block in directions:
        check_count("each block in directions", block, 0)
    checked = {int(b): checked_vector(f"directions[{b}]", directions[b]).cpu() for b in sorted(directions)}
    widths = sorted({len(direction) for direction in checked.values()})
    if len(widths) != 1:
        raise ValueError(f"directions must hold one or more tensors of one width, got widths {widths}")
    return checked


def _rows(name: str, rows: Iterable[Any], kind: type) -> tuple[Any, ...]:
    found = tuple(rows) if isinstance(rows, Iterable) else (None,)
    if not all(isinstance(row, kind) for row in found):
        raise TypeError(f"{name} must be a list of steerx.vectors.{kind.__name__}, got {rows!r}")
    return found


def _common_identity(first: ModelIdentity | None, second: ModelIdentity | None) -> ModelIdentity | None:
    """The fuller of two identities, which must not contradict each other."""
    if first is None or second is None:
        return first or second
    if reason := difference(first, second):
        raise ValueError(
            f"cannot combine vectors made for different models, {first} and {second}: {reason}. "
            "If that is meant, use SteeringVector(vector.directions) for one of them"
        )
    return max(first, second, key=lambda identity: len(identity.fingerprint))
