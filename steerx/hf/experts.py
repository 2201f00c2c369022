"""What a mixture of experts copies for each token."""

from __future__ import annotations

from steerx.hf.structure import TextStack

_USUAL_EXPERTS = 8  # for each token, where the config has another name for that number


def copied_for_a_token(stack: TextStack) -> int:
    """The bytes of weights that one layer copies. transformers may switch to "batched_mm" inside generate."""
    if getattr(stack.config, "_experts_implementation", None) != "batched_mm":
        return 0
    sizes = (
        sum(weight.nbytes // len(weight) for weight in block.parameters() if weight.ndim == 3)
        for block in stack.blocks[-2:]  # dense layers come first, or alternate
    )
    return int(max(sizes) * getattr(stack.config, "num_experts_per_tok", _USUAL_EXPERTS))
