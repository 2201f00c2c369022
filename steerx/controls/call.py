"""One call of a model, as the controls that steer it see it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from steerx.hf.identity import ModelIdentity, check_model
from steerx.hf.sites import Site
from steerx.hooks.edits import editing
from steerx.hooks.steering import Edit, Positions, Steering

Processor = Callable[[Tensor, Tensor], Tensor]  # (input_ids [B, T], scores [B, V]) -> scores

_TRANSFER = "Use steerx.load(path, model, allow_transfer=True)"  # a call has no allow_transfer of its own


@dataclass(frozen=True, eq=False)
class Call:
    """The prompts that are about to be answered, and what controls have asked to be done meanwhile."""

    model: Any
    input_ids: Tensor | None = None  # [prompts, T], padded on the left. None if they came as embeddings
    attention_mask: Tensor | None = None
    steerings: list[Steering] = field(default_factory=list)
    processors: list[Processor] = field(default_factory=list)

    def edit(self, edits: Iterable[Edit], strength: Tensor, positions: Positions = "all") -> None:
        """Change the outputs of blocks."""
        self.steerings.append(Steering(tuple(edits), strength, positions))

    def process(self, processor: Processor) -> None:
        """Change the scores of each next token, as a transformers logits processor does."""
        self.processors.append(processor)

    def check(
        self, made_for: ModelIdentity | None, what: str, width: int, sites: Sequence[Site] = ()
    ) -> None:
        """Raise unless ``what`` (say "vector"), of this width and at these sites, suits the model."""
        check_model(self.model, made_for, what=what, width=width, sites=sites, remedy=_TRANSFER)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """A block in which the edits act on this caller's forwards, and on no other's."""
        with ExitStack() as stack:
            for steering in self.steerings:
                stack.enter_context(editing(self.model, steering, this_thread=True))
            yield


def for_rows(strength: Tensor, scores: Tensor) -> Tensor:
    """``[B]``: a strength for each row of ``scores``. Beams and return sequences share their prompt's."""
    if len(scores) % strength.numel():
        raise ValueError(f"the strength or beta has {strength.numel()} entries, for {len(scores)} rows")
    return strength.to(scores.device).reshape(-1, 1).expand(-1, len(scores) // strength.numel()).flatten()
