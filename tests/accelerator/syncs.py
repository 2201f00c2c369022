"""How often a generation makes the host wait for the device, and the checks that ride on those waits."""

from unittest import mock

import torch

import steerx
from steerx.candidates import shared_kv
from tests.accelerator.features import CONTROLS, model_on
from tests.helpers.decoding import Recorder
from tests.helpers.device import DEVICE, counting
from tests.helpers.uses import VECTOR, inputs

EXTRA = 3  # tokens by which the two generations differ


def per_token(name, route, **options):
    """The syncs and the uploads that steerx's own code causes for each further token, and all syncs."""
    model, rounds = model_on(DEVICE), []
    control = name and CONTROLS[name](model)
    if name == "rad":
        score = control.value._score
        control.value._score = lambda *args: rounds.append(1) or score(*args)
    options = {"input_ids": torch.tensor([[5, 6, 7], [8, 9, 10]], device=DEVICE), **options}

    def run(tokens):
        torch.manual_seed(0)
        rounds.clear()
        settings = {**options, "max_new_tokens": tokens, "eos_token_id": 0, "min_new_tokens": tokens}
        with counting() as events:
            if route == "steerx":
                steerx.generate(model, control=control, streamer=Recorder(), **settings)
            elif control is VECTOR:
                with control.apply(model):
                    model.generate(**settings)
            else:
                model.generate(logits_processor=[control] if control else None, **settings)
        own = [(event, count) for (event, line), count in events.items() if line.startswith("steerx")]
        return {
            "syncs": sum(count for event, count in own if event == "sync"),
            "uploads": sum(count for event, count in own if event == "upload"),
            "all": sum(count for (event, _), count in events.items() if event == "sync"),
            "rounds": len(rounds),
        }

    run(1)  # what is done once for a model or a control
    short, long = run(2), run(2 + EXTRA)
    return {key: (long[key] - short[key]) / EXTRA for key in short}


def spoiled(name, route, number, do_sample):
    """Generate from scores that all become ``number`` at the second token. Gives the error and the stream."""
    model, streamer = model_on(DEVICE), Recorder()
    options = {**inputs(model), "max_new_tokens": 5, "do_sample": do_sample, "streamer": streamer}

    def spoil(input_ids, scores):
        return scores if input_ids.shape[1] == 6 else torch.full_like(scores, number)

    processors = [spoil, *([CONTROLS[name](model)] if name else [])]
    generate = steerx.generate if route == "steerx" else type(model).generate
    return _failure(lambda: generate(model, logits_processor=processors, **options)), len(streamer.events) - 1


def bad_value(number, bounds):
    def value(step):
        return torch.full(step.active.shape, number, device=DEVICE)

    value.bounds, model = bounds, model_on(DEVICE)
    control = steerx.ValueGuidance(value)
    return _failure(lambda: steerx.generate(model, **inputs(model), control=control, max_new_tokens=1))


def wider_scores():
    model = model_on(DEVICE)
    scores = torch.arange(300.0, device=DEVICE)[None]
    return _failure(lambda: CONTROLS["sasa"](model)(torch.tensor([[5, 6]], device=DEVICE), scores))


def overflowing(**options):
    model, forwards = model_on(DEVICE), []
    with (
        VECTOR.apply(model, 3e38),
        model.lm_head.register_forward_hook(lambda *_: forwards.append(1)),
    ):
        return _failure(lambda: model.generate(**inputs(model), max_new_tokens=9, **options)), len(forwards)


def masks_built(architecture):
    """How many sibling masks a forward over candidates builds, on a model of two layers."""
    model = model_on(DEVICE, architecture)
    sasa = CONTROLS["sasa"](model)
    with mock.patch.object(shared_kv, "allowed_slots", wraps=shared_kv.allowed_slots) as build:
        steerx.generate(model, **inputs(model), control=sasa, max_new_tokens=1)
    return build.call_count


def _failure(run):
    try:
        run()
    except ValueError as error:
        return str(error)
    return ""


def broken_rules():
    """Which of these mistakes the device refuses, and how many syncs it counts in four that need one."""
    here, there = torch.ones(3), torch.ones(3, device=DEVICE)
    mistakes = [
        lambda: here + there,
        lambda: here[there.long()],
        lambda: torch.cat([here, there]),
        lambda: there.numpy(),
        lambda: there.long()[None] @ there.long()[:, None],
        lambda: there.clone().exponential_(generator=torch.Generator()),
    ]
    refused = 0
    for mistake in mistakes:
        try:
            mistake()
        except (RuntimeError, TypeError):
            refused += 1
    with counting() as events:
        _ = there.tolist(), bool(there.any()), there[there > 0], there.nonzero(), there * here[0]
    return refused / len(mistakes), events.total()
