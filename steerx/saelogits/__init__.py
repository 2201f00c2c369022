"""SAELogits, each of its stages, and hooks for single latents. See docs/guides/sae.md."""

from steerx.saelogits.candidates import Candidate, describe
from steerx.saelogits.causal import output_scores
from steerx.saelogits.extraction import extract
from steerx.saelogits.hooks import add_latent, clamp_latent
from steerx.saelogits.judges import ChatJudge, EndpointJudge, EntailmentJudge
from steerx.saelogits.judging import JudgeError, NoLatentFitsError, Verdict, choose
from steerx.saelogits.method import sae_logits
from steerx.saelogits.ranking import Power, rank
from steerx.saelogits.statistics import Statistics, latent_statistics
from steerx.saelogits.weighting import compose

__all__ = [
    "Candidate",
    "ChatJudge",
    "EndpointJudge",
    "EntailmentJudge",
    "JudgeError",
    "NoLatentFitsError",
    "Power",
    "Statistics",
    "Verdict",
    "add_latent",
    "choose",
    "clamp_latent",
    "compose",
    "describe",
    "extract",
    "latent_statistics",
    "output_scores",
    "rank",
    "sae_logits",
]
