"""The logit lens."""

from steerx.lens.tokens import TopTokens, logit_lens

__all__ = ["TopTokens", "logit_lens"]
