"""Fused ops on logits and hidden states, for the CPU and CUDA. See docs/kernels.md."""

from steerx.ops.backends import build_info
from steerx.ops.checks import NORMALIZATIONS
from steerx.ops.guidance import (
    candidate_margins,
    head_shift,
    normalize_values,
    select_candidates,
    shift_logits,
)
from steerx.ops.rule import DEFAULT, CandidateRule, Candidates, Default, candidate_rule
from steerx.ops.sae import Latents, sae_decode, sae_encode

__all__ = [
    "DEFAULT",
    "NORMALIZATIONS",
    "CandidateRule",
    "Candidates",
    "Default",
    "Latents",
    "build_info",
    "candidate_margins",
    "candidate_rule",
    "head_shift",
    "normalize_values",
    "sae_decode",
    "sae_encode",
    "select_candidates",
    "shift_logits",
]
