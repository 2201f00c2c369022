"""Judges: which of the candidate latents mean the concept."""

from steerx.saelogits.judges.chat import ChatJudge
from steerx.saelogits.judges.endpoint import EndpointJudge
from steerx.saelogits.judges.entailment import EntailmentJudge

__all__ = ["ChatJudge", "EndpointJudge", "EntailmentJudge"]
