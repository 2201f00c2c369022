"""What the experiments share: options, models, judges and the way that results are written."""

import argparse
from pathlib import Path

import torch
from transformers import pipeline

from benchmarks.common import start
from steerx.evaluation.statistics import mean_interval
from steerx.hf import models

GPT2 = "openai-community/gpt2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NLI = "facebook/bart-large-mnli"


def arguments(description, model=GPT2):
    """A parser with the options that every experiment has."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "data", type=Path, nargs="?", help="a data folder; without one, load the sets by name"
    )
    parser.add_argument("--model", default=model)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="by default float32 on a CPU, else the checkpoint's")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def load_model(options, name=None):
    if name is None:
        start(options.device)
    return models.load_model(name or options.model, options.device, options.dtype)


def zero_shot(name, device):
    """From a hypothesis to a scorer: an NLI model's probability that a text entails it."""
    classify = pipeline("zero-shot-classification", name, device=device, batch_size=16)

    def scorer(hypothesis):
        def score(texts):
            texts = [text.strip() or "." for text in texts]
            return [row["scores"][0] for row in classify(texts, [hypothesis], hypothesis_template="{}")]

        return score

    return scorer


def scores_of(row):
    return [sample.score for sample in row.samples]


def plus_minus(values, digits=2, sign=""):
    """The mean and the half-width of its 95% interval."""
    mean, _, high = mean_interval(values)
    return f"{mean:{sign}.{digits}f} ± {high - mean:.{digits}f}"


def gain(row, plain, digits=2):
    """The difference between two rows of a sweep, paired by prompt."""
    return plus_minus([a - b for a, b in zip(scores_of(row), scores_of(plain), strict=True)], digits, "+")
