"""Linear probes on a language model's hidden states."""

from steerx.probe.evaluation import Evaluation
from steerx.probe.probe import Probe

__all__ = ["Evaluation", "Probe"]
