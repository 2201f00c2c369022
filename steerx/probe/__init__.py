"""Linear probes on a language model's hidden states."""

from steerx.probe.probe import Probe

__all__ = ["Probe"]
