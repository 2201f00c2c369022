"""Writing many texts under a control, and measuring what it does to them."""

from steerx.evaluation.calibration import UnreachableBudgetError, calibrate
from steerx.evaluation.completion import Completion, complete
from steerx.evaluation.eliciting import Pairs, elicit
from steerx.evaluation.results import Sample, Sweep, SweepRow
from steerx.evaluation.sweeping import sweep

__all__ = [
    "Completion",
    "Pairs",
    "Sample",
    "Sweep",
    "SweepRow",
    "UnreachableBudgetError",
    "calibrate",
    "complete",
    "elicit",
    "sweep",
]
