"""Steering vectors, added to a model's residual stream by forward hooks."""

from steerx.hooks.steering import Edit
from steerx.vectors.composition import Component, Dropped
from steerx.vectors.hooks import apply_edits
from steerx.vectors.vector import SteeringVector

__all__ = ["Component", "Dropped", "Edit", "SteeringVector", "apply_edits"]
