"""Example sets with lists of messages, from the file to a control."""

import json
from pathlib import Path

import pytest
import torch

import steerx
from tests.cli.helpers import NEGATIVES, POSITIVES


@pytest.mark.parametrize("model", ["chat", "base"])
def test_a_preference_set_is_fitted_with_its_prompts(cli, model):
    def save(name, shape):
        pairs = enumerate(zip(POSITIVES, NEGATIVES, strict=True))
        Path(name).write_text(json.dumps([shape(f"Question {n}?", *pair) for n, pair in pairs]))
        cli(f"fit --model {model} --data {name} --method diffmean --out {name[0]}")
        return steerx.SteeringVector.load(name[0]).directions

    def chat(asked, answer):
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]

    found = save("messages.json", lambda q, a, b: {"chosen": chat(q, a), "rejected": chat(q, b)})
    if model == "chat":
        expected = save("texts.json", lambda q, a, b: {"prompt": q, "chosen": a, "rejected": b})
    else:
        expected = save("texts.json", lambda q, a, b: {"chosen": f"{q}\n{a}", "rejected": f"{q}\n{b}"})
    torch.testing.assert_close(found, expected)
