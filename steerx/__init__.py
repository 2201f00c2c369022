"""Steer what a language model writes, without fine-tuning it."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steerx import controls as controls
    from steerx import ops as ops
    from steerx import plots as plots
    from steerx.controls import load as load
    from steerx.decoding import decode as decode
    from steerx.decoding import generate as generate
    from steerx.evaluation import UnreachableBudgetError as UnreachableBudgetError
    from steerx.evaluation import calibrate as calibrate
    from steerx.evaluation import complete as complete
    from steerx.evaluation import elicit as elicit
    from steerx.evaluation import sweep as sweep
    from steerx.guidance import TraceStep as TraceStep
    from steerx.guidance import ValueGuidance as ValueGuidance
    from steerx.hf.routes import route as route
    from steerx.lens import logit_lens as logit_lens
    from steerx.likelihood import logprobs as logprobs
    from steerx.methods import ARGS as ARGS
    from steerx.methods import FUDGE as FUDGE
    from steerx.methods import RAD as RAD
    from steerx.methods import SASA as SASA
    from steerx.ops import build_info as build_info
    from steerx.probe import Probe as Probe
    from steerx.reports import explain as explain
    from steerx.reports import report as report
    from steerx.reports import trace_table as trace_table
    from steerx.sae import SAE as SAE
    from steerx.saelogits import add_latent as add_latent
    from steerx.saelogits import clamp_latent as clamp_latent
    from steerx.saelogits import sae_logits as sae_logits
    from steerx.scorers import ClassifierValue as ClassifierValue
    from steerx.scorers import PrefixScorer as PrefixScorer
    from steerx.scorers import RewardValue as RewardValue
    from steerx.scorers import Scorer as Scorer
    from steerx.values import MarginValue as MarginValue
    from steerx.values import Step as Step
    from steerx.vectors import SteeringVector as SteeringVector

# Names load on first use, so that the command line starts without importing torch.
_HOMES = {
    "Probe": "probe",
    "build_info": "ops",
    "load": "controls",
    "decode": "decoding",
    "generate": "decoding",
    "UnreachableBudgetError": "evaluation",
    "calibrate": "evaluation",
    "complete": "evaluation",
    "elicit": "evaluation",
    "sweep": "evaluation",
    "TraceStep": "guidance",
    "ValueGuidance": "guidance",
    "route": "hf.routes",
    "SASA": "methods",
    "logprobs": "likelihood",
    "ARGS": "methods",
    "FUDGE": "methods",
    "RAD": "methods",
    "ClassifierValue": "scorers",
    "PrefixScorer": "scorers",
    "RewardValue": "scorers",
    "Scorer": "scorers",
    "MarginValue": "values",
    "Step": "values",
    "SteeringVector": "vectors",
    "logit_lens": "lens",
    "explain": "reports",
    "report": "reports",
    "trace_table": "reports",
    "SAE": "sae",
    "sae_logits": "saelogits",
    "add_latent": "saelogits",
    "clamp_latent": "saelogits",
}
__all__ = [*_HOMES, "controls", "ops", "plots"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES and (name.startswith("_") or not find_spec(f"steerx.{name}")):
        raise AttributeError(f"module 'steerx' has no attribute {name!r}")
    module = import_module(f"steerx.{_HOMES.get(name, name)}")
    value = globals()[name] = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
