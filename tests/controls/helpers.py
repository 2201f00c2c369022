"""One control of each kind on tiny models, and the scores that it gives."""

import dataclasses

import torch

import steerx
from steerx.hf.identity import identify
from steerx.vectors import Component, Dropped
from tests.helpers.models import WIDTH
from tests.helpers.oracle import prompts, random_probe


def length(texts):
    return [1 / (1 + len(text.encode()) + ord(text[-1:] or " ") % 7) for text in texts]


def parity(step):
    return (step.candidate_ids % 2).float()


def calibrated_probe(model):
    return dataclasses.replace(random_probe(), identity=identify(model), log_odds_scale=0.5)


def composed_vector(model):
    rows = [Component(3, 0.5, 2.0, 1.5, (" joy", "é"))], [Dropped(7, "off topic")]
    return steerx.SteeringVector({1: torch.linspace(-1, 1, WIDTH)}, identify(model), *rows, strength=-2.5)


def save_pair(pair, folder):
    for part in pair:
        part.save_pretrained(folder)
    return folder


@torch.no_grad()
def scores_of(control, model):
    inputs = prompts(5, 5)
    if isinstance(control, steerx.SteeringVector):
        with control.apply(model):
            return model(**inputs).logits
    return control(inputs["input_ids"], model(**inputs).logits[:, -1])
