"""What is to be done to the outputs of a model's blocks, as plain data that any engine can run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from steerx._support.arguments import check_count

Part = Literal["all", "prompt", "response"]
# Or tokens' indices: from 0 up at the text's first token, and from -1 down at the prompt's last.
Positions = Part | Sequence[int]

_MAX_INDEX = 2**31


@dataclass(frozen=True, eq=False)
class Edit:
    """Replaces a block's output ``states [B, T, H]`` by ``change(states, strength, *tensors)``.

    ``strength`` is float32, a scalar or ``[B, 1, 1]``. It and ``tensors`` arrive on the states' device, and
    the result is cast to the states' dtype. ``change`` treats each position alone and modifies nothing.

    A CUDA graph holds ``change`` itself, and takes new ``tensors`` and strengths without a new capture. So
    pass the same function each time, with all that varies in ``tensors``. If it syncs with the host or reads
    state that can change, set ``replayable`` to False.

    Set ``stackable`` if ``change`` also takes each of its tensors with one for each row, as
    ``[B, 1, *shape]``. A server then makes all of its requests' edits with that function in one call.

    Set ``additive`` if what ``change`` adds does not depend on the states. Gradients then pass it unchanged.
    """

    block: int
    change: Callable[..., Tensor]
    tensors: tuple[Tensor, ...] = ()
    replayable: bool = True
    stackable: bool = False
    additive: bool = False


@dataclass(frozen=True, eq=False)
class Steering:
    """Edits with their checked options. It holds no reference to a model."""

    edits: tuple[Edit, ...]
    strength: Tensor  # float32, a scalar or one for each prompt
    positions: Positions = "all"
    prompt_lengths: tuple[int, ...] = ()  # none, one for all prompts, or one for each
    # From the whole texts' ids [B, T], perhaps padded on the left, to those of `positions` that are edited.
    where: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        vars(self)["positions"] = checked_positions(self.positions)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.strength, *(tensor for edit in self.edits for tensor in edit.tensors)]

    @property
    def is_uniform(self) -> bool:
        """Whether every row and position is treated alike."""
        return self.positions == "all" and self.strength.ndim == 0 and self.where is None

    @property
    def replayable(self) -> bool:
        """Whether every step after the prompt does the same work, on the device alone."""
        counts = not isinstance(self.positions, str) and max(self.positions) >= 0
        return not counts and self.where is None and all(edit.replayable for edit in self.edits)

    @property
    def prompts(self) -> int:
        """How many prompts it tells apart."""
        return max(self.strength.numel(), len(self.prompt_lengths))

    def among(self, tokens: int, prompt_end: int | Tensor, start: int | Tensor = 0) -> bool | Tensor:
        """Which of ``tokens`` adjacent positions are in ``positions``: all, none, or each of ``[B or 1, T]``.

        Args:
            prompt_end: the index among them of the first token after the prompt, for all rows or for each.
            start: likewise, that of the text's first token. Either may lie outside them.
        """
        if self.positions == "all":
            return True
        if not isinstance(self.positions, str):
            if isinstance(prompt_end, int) and prompt_end <= 0 and max(self.positions) < 0:
                return False
            ends, starts = (torch.as_tensor(at, device="cpu").reshape(-1, 1, 1) for at in (prompt_end, start))
            indices = torch.tensor(self.positions, device="cpu")
            columns = indices + torch.where(indices < 0, ends, starts)
            return (torch.arange(tokens, device="cpu")[:, None] == columns).any(dim=-1)
        response = self.positions == "response"
        # The prompt's last position belongs to both: its state chooses the response's first token.
        edge = prompt_end - 1 if response else prompt_end
        if isinstance(edge, int):
            if not 0 < edge < tokens:
                return response == (edge <= 0)
            edge = torch.tensor([edge])
        return (torch.arange(tokens, device=edge.device) >= edge[:, None]) == response

    def acts_at(self, ids: Sequence[int] | Tensor, prompt_length: int) -> bool:
        """Whether the last position of an unpadded text is edited."""
        index = len(ids) - 1
        if not self.among(1, prompt_length - index, -index):
            return False
        return self.where is None or bool(self.where(torch.as_tensor(ids)[None])[0, -1])


def checked_positions(positions: Positions | Tensor) -> Part | tuple[int, ...]:
    given: Any = positions
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) and given in get_args(Part):
        return given  # type: ignore[return-value]
    if not isinstance(given, list | tuple | range) or not given:
        raise ValueError(
            f"positions must be one of {get_args(Part)}, or a list of tokens' indices, got {positions!r:.80}"
        )
    for index in given:
        check_count("each index in positions", index, -_MAX_INDEX, _MAX_INDEX)
    return tuple(sorted(set(map(int, given))))
