"""Fused ops on logits and hidden states, for the CPU and CUDA. See docs/internals/kernels.md."""

from steerx.ops import attention, linear
from steerx.ops.backends import build_info
from steerx.ops.checks import NORMALIZATIONS
from steerx.ops.guidance.candidate_margins import candidate_margins
from steerx.ops.guidance.head_shift import head_shift
from steerx.ops.guidance.select_candidates import select_candidates
from steerx.ops.guidance.shift_logits import normalize_values, shift_logits
from steerx.ops.rule import DEFAULT, CandidateRule, Candidates, Default, candidate_rule
from steerx.ops.sae.decode import sae_decode
from steerx.ops.sae.encode import sae_encode
from steerx.ops.sae.latents import Latents

__all__ = [
    "DEFAULT",
    "NORMALIZATIONS",
    "CandidateRule",
    "Candidates",
    "Default",
    "Latents",
    "attention",
    "build_info",
    "candidate_margins",
    "candidate_rule",
    "head_shift",
    "linear",
    "normalize_values",
    "sae_decode",
    "sae_encode",
    "select_candidates",
    "shift_logits",
]
