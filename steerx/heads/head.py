"""A value head's tensors and formula."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from steerx import ops
from steerx.ops import checks

_TENSORS = ("table", "weight", "down", "offset", "up")


@dataclass(frozen=True)
class Rule:
    """Which tokens are candidates, as in `steerx.ops.select_candidates`, and whether others are banned."""

    top_k: int | None = 20
    top_p: float | None = None
    max_candidates: int | None = None
    mask_non_candidates: bool = False

    def __post_init__(self) -> None:
        ops.candidate_rule(self.top_k, self.top_p, self.max_candidates)
        checks.flag("mask_non_candidates", self.mask_non_candidates)

    def shift(
        self,
        scores: Tensor,
        queries: Tensor,
        unembedding: Tensor,
        tables: Tensor,
        heads: Tensor | None,
        strengths: Tensor | float,
    ) -> Tensor:
        """`steerx.ops.head_shift` under this rule, with each row's values centred."""
        tokens = scores.shape[1]
        if tokens < tables.shape[1] or tokens < len(unembedding):  # an unembedding can be padded
            tables, unembedding = tables[:, :tokens], unembedding[:tokens]
        rule = (self.top_k, self.top_p, self.max_candidates, "center", self.mask_non_candidates)
        return ops.head_shift(scores, queries, unembedding, tables, heads, strengths, *rule)


@dataclass(frozen=True, eq=False)
class Head:
    """``value(c) = table[c] + unembedding[c] . query``, with ``query = weight + (down h + offset) up``.

    ``h`` is the state after the final norm that gave this step's scores. Steering adds strength times a
    candidate's value, less the mean value under the model's own distribution.
    """

    table: Tensor = field(repr=False)  # [V]
    weight: Tensor = field(repr=False)  # [H]
    down: Tensor = field(repr=False)  # [R, H]
    offset: Tensor = field(repr=False)  # [R]
    up: Tensor = field(repr=False)  # [R, H]
    rule: Rule = Rule()

    def __post_init__(self) -> None:
        for name, tensor in self.tensors().items():
            checks.dense(name, tensor)
            checks.dtype(name, tensor, checks.FLOAT_DTYPES)
            if not tensor.isfinite().all():
                raise ValueError(f"{name} must be finite, but holds NaN or infinity")
            object.__setattr__(self, name, tensor.detach().float().contiguous())
        tokens, width, rank = self.table.numel(), self.weight.numel(), self.offset.numel()
        shapes = [(tokens,), (width,), (rank, width), (rank,), (rank, width)]
        for (name, tensor), shape in zip(self.tensors().items(), shapes, strict=True):
            if tensor.shape != shape:
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")

    @classmethod
    def from_file(cls, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Head:
        """The head in the tensors and settings of a saved `steerx.ValueHead`."""
        return cls(**{name: tensors[name] for name in _TENSORS}, rule=Rule(**settings["rule"]))

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _TENSORS}

    def settings(self) -> dict[str, Any]:
        return {"rule": asdict(self.rule)}

    def to(self, device: torch.device | str) -> Head:
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return replace(self, **moved)

    def queries(self, states: Tensor) -> Tensor:
        """Float32 ``[B, H]`` for ``states [B, H]``."""
        return queries(states, self.down, self.offset, self.up, self.weight)

    def values(self, states: Tensor, unembedding: Tensor, ids: Tensor) -> Tensor:
        """Float32 ``[B, K]``: the values of the tokens ``ids [B, K]``."""
        rows = embedding(ids, unembedding).float()  # a copy, so it can take the products
        return self.table[ids] + rows.mul_(self.queries(states)[:, None]).sum(dim=2)

    def shift(self, scores: Tensor, states: Tensor, unembedding: Tensor, strengths: Tensor | float) -> Tensor:
        """A steered copy of ``scores [B, V]``. A row whose strength is 0 is unchanged."""
        return self.rule.shift(scores, self.queries(states), unembedding, self.table[None], None, strengths)


def queries(
    states: Tensor, down: Tensor, offset: Tensor, up: Tensor, weight: Tensor, used: Tensor | None = None
) -> Tensor:
    """`Head.queries`, in which a row reads only the features that ``used [B, R]`` marks."""
    # The offset cancels the states' mean, which is far too large for half precision.
    with torch.autocast(states.device.type, enabled=False):
        features = torch.addmm(offset, states.float(), down.T)
        return torch.addmm(weight, features if used is None else features.where(used, 0.0), up)
