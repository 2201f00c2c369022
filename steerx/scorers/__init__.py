"""Classifiers, reward models and functions of text, as values for `steerx.ValueGuidance`."""

from steerx.scorers.prefix_scorer import PrefixScorer
from steerx.scorers.scorer import Scorer
from steerx.scorers.values import ClassifierValue, RewardValue

__all__ = ["ClassifierValue", "PrefixScorer", "RewardValue", "Scorer"]
