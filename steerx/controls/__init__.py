"""What every control is, how it joins a call, and how it is saved and loaded."""

from steerx._support.storage import CONTROL_FILE
from steerx.controls.call import Call, for_rows
from steerx.controls.control import Control, Controls, attached
from steerx.controls.loading import describe, load
from steerx.controls.state import State, Target

__all__ = [
    "CONTROL_FILE",
    "Call",
    "Control",
    "Controls",
    "State",
    "Target",
    "attached",
    "describe",
    "for_rows",
    "load",
]
