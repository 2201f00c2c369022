"""Fused ops on logits and hidden states, for the CPU and CUDA. See docs/kernels.md."""

from steerx.ops.backends import build_info
from steerx.ops.checks import NORMALIZATIONS
from steerx.ops.guidance import candidate_margins, normalize_values, select_candidates, shift_logits
from steerx.ops.rule import DEFAULT, CandidateRule, Candidates, Default, candidate_rule

__all__ = [
    "DEFAULT",
    "NORMALIZATIONS",
    "CandidateRule",
    "Candidates",
    "Default",
    "build_info",
    "candidate_margins",
    "candidate_rule",
    "normalize_values",
    "select_candidates",
    "shift_logits",
]
