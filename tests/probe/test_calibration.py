"""Log-odds are judged on fresh data, by log loss and by how often confident answers are right."""

import math

import pytest
import torch
from torch.nn.functional import softplus

from steerx import Probe
from steerx.hf.states import read_states
from steerx.probe.fisher import shrunk_discriminant
from steerx.probe.moments import Moments
from tests.probe.helpers import NEGATIVES, POSITIVES, random_texts

GUESSING = math.log(2)


def log_loss(positive, negative):
    return float(softplus(-positive).mean() + softplus(negative).mean()) / 2


def prefix_log_odds(probe, model, tokenizer, texts):
    ids = torch.tensor(tokenizer(texts).input_ids)
    return probe.log_odds(probe.margins(read_states(model, ids, torch.ones_like(ids), probe.site)))[:, 1:]


def gaussian_log_odds(sizes, separation, seed, width=100, length=1):
    """Fresh texts' log-odds after a fit on normal classes. A text's prefixes share most of their noise."""
    generator = torch.Generator().manual_seed(seed)

    def draw(count, label):
        shared, own = (torch.randn(count, n, width, generator=generator).double() for n in (1, length))
        return 0.8 * shared + 0.6 * own + (0.5 - label) * separation / math.sqrt(width) + 3

    folds = [Moments.empty(width, torch.device("cpu")) for _ in range(2)]
    for fold in folds:
        for label, size in enumerate(sizes):
            fold.add(label, size // 2, draw(size // 2, label).flatten(0, 1))
    weight, bias, scale = shrunk_discriminant(folds, 0.7)
    return [scale * (draw(300, label) @ weight + bias).flatten() for label in range(2)]


def test_probabilities_of_held_out_prefixes_match_their_frequencies(model, tokenizer):
    alphabets = "aaabbcde", "abcddeee"
    probe = Probe.fit(model, tokenizer, *(random_texts(200, a, seed) for seed, a in enumerate(alphabets)))
    fresh = [random_texts(400, alphabet, seed) for seed, alphabet in enumerate(alphabets, 2)]
    positive, negative = (prefix_log_odds(probe, model, tokenizer, texts).flatten() for texts in fresh)
    probability = torch.cat([positive, negative]).sigmoid()
    truth = torch.cat([torch.ones_like(positive), torch.zeros_like(negative)])
    for members in probability.argsort().chunk(5):
        assert abs(probability[members].mean() - truth[members].mean()) < 0.06
    assert log_loss(positive, negative) < GUESSING - 0.1


@pytest.mark.parametrize("positions", ["all", "last"])
@pytest.mark.parametrize("count", [2, 5, 20])
def test_few_meaningless_examples_give_no_confidence(model, tokenizer, count, positions):
    fresh = random_texts(100, "abcdefgh", 99)
    losses = []
    for seed in range(5):
        texts = random_texts(2 * count, "abcdefgh", seed)
        probe = Probe.fit(model, tokenizer, texts[:count], texts[count:], positions=positions)
        log_odds = prefix_log_odds(probe, model, tokenizer, fresh)
        losses.append(log_loss(log_odds, log_odds))
        assert probe.log_odds_scale > 0  # chance never turns the steering around
    assert sum(losses) / len(losses) < GUESSING + 0.06


def test_with_much_data_the_log_odds_are_the_true_ones():
    positive, negative = gaussian_log_odds((4000, 4000), separation=2, seed=0, width=10)
    # True log-odds of classes that are d deviations apart have mean +-d**2 / 2 and deviation d.
    assert [positive.mean(), negative.mean(), positive.std()] == pytest.approx([2, -2, 2], abs=0.3)


@pytest.mark.parametrize("length", [1, 10])
@pytest.mark.parametrize("sizes", [(10, 10), (10, 200), (200, 10)])
def test_more_dimensions_than_examples(sizes, length):
    runs = [gaussian_log_odds(sizes, 3, seed, length=length) for seed in range(8)]
    positive, negative = (torch.cat(side) for side in zip(*runs, strict=True))
    loss = log_loss(positive, negative)
    assert loss < GUESSING - 0.1
    assert loss < log_loss(positive / 2, negative / 2)  # less confidence would not help
    assert abs((positive > 0).double().mean() - (negative < 0).double().mean()) < 0.15


def test_an_uncalibrated_probe_refuses(model, tokenizer):
    probe = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, recipe="toolkit")
    with pytest.raises(ValueError, match="not calibrated"):
        probe.log_odds(torch.zeros(1))
