"""The sparse result of an encoding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from steerx.ops import checks
from steerx.ops.rule import used_slots


@dataclass(frozen=True, eq=False)
class Latents:
    """Each token's active latents, in its first `counts` slots. The other slots hold id -1 and value 0."""

    ids: Tensor  # int64 [..., slots]
    values: Tensor  # float32 [..., slots]
    counts: Tensor  # int32 [...]; more than the slots only when a `capacity` was too small
    size: int  # how many latents the SAE has
    # float32 [..., 1], from an SAE that normalises its input: it decodes to x_hat * scale + shift.
    scale: Tensor | None = None
    shift: Tensor | None = None

    def to_dense(self) -> Tensor:
        """[..., size], with 0 for the inactive latents."""
        check_slots(self.ids, self.values, self.counts)
        used = used_slots(self.ids, self.counts) & (self.ids < self.size)
        dense = self.values.new_zeros(*self.counts.shape, self.size)
        return dense.scatter_add_(
            -1, torch.where(used, self.ids, 0).long(), torch.where(used, self.values, 0.0)
        )


def check_slots(ids: Tensor, values: Tensor, counts: Tensor) -> None:
    checks.dtype("latents.ids", ids, checks.INDEX_DTYPES)
    if ids.dim() == 0:
        raise ValueError("latents.ids must have shape [..., slots], got []")
    checks.operand("latents.values", values, ids.shape, checks.FLOAT_DTYPES, ids.device)
    checks.operand("latents.counts", counts, ids.shape[:-1], checks.INDEX_DTYPES, ids.device)
