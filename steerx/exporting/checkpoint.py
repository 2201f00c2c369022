"""A vector as biases in a whole checkpoint."""

from __future__ import annotations

from functools import partial
from typing import Any

from steerx.exporting import weights
from steerx.exporting.checking import reloaded_logits
from steerx.exporting.plan import Job, Plan


def plan(job: Job) -> Plan:
    model = job.stack.model
    weights.check_plain(model)
    state, settings = model.state_dict(), _settings_by_bias(model, job.stack.config)
    biases = job.biases(
        lambda path: f"{path}.bias" in state or f"{path}.bias" in settings,
        "which has no bias, and no setting of the model gives it one",
    )
    changed = {f"{path}.bias": bias for path, bias in biases.items()}
    # They stay in float32, for whoever loads the checkpoint in that.
    changed |= {name: bias + state[name].cpu() for name, bias in changed.items() if name in state}
    needed = {settings[name]: True for name in changed if name not in state}
    return Plan(partial(weights.save, job, needed, changed), partial(reloaded_logits, job))


def _settings_by_bias(model: Any, config: Any) -> dict[str, str]:
    """For each bias that the model could have, the setting that adds it, such as ``mlp_bias``."""
    present = weights.skeleton(model, {}).state_dict().keys()
    found: dict[str, str] = {}
    for setting in (name for name, value in config.to_dict().items() if "bias" in name and value is False):
        names = weights.skeleton(model, {setting: True}).state_dict().keys()
        if names >= present and all(name.endswith("bias") for name in names - present):
            found |= dict.fromkeys(names - present, setting)
    return found
