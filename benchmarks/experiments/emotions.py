"""Ekman's six emotions: SAELogits against DiffMean at one block and at all, and three ways to set a strength.

python -m benchmarks.experiments.emotions DATA --sae SAE
"""

import math
from functools import cache, partial
from statistics import fmean, harmonic_mean

import numpy as np

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments import emotion_judge
from benchmarks.experiments.bench import Bench, sae_arguments, signatures
from benchmarks.experiments.common import plus_minus
from benchmarks.experiments.data import EKMAN, goemotions, only

RULES = ("best strength each", "one strength", "one KL budget")
BASELINE = "DiffMean, one block"


def fit_vectors(bench, examples):
    """``{method: {emotion: vector}}``. Where no latent fits, SAELogits does not steer."""
    vectors = {method: {} for method in (*bench.variants, BASELINE, "DiffMean, all blocks")}
    print_header("emotion", *bench.variants)
    for emotion in EKMAN:
        pair = examples[emotion], examples["neutral"]
        latents = [bench.sae_logits(*pair, emotion, **settings) for settings in bench.variants.values()]
        every = bench.diff_mean(*pair, "all")
        one = steerx.SteeringVector({bench.block: every.directions[bench.block]}, every.identity)
        for own, vector in zip(vectors.values(), (*latents, one, every), strict=True):
            own[emotion] = vector
        print_row(emotion, *map(signatures, latents))
    return vectors


def measurer(bench, judge, prompts, kl):
    """From an emotion, a vector and a strength to an array: a row for each figure, a column for each text."""
    plain = bench.write(prompts)

    @cache
    def measure(emotion, vector=None, strength=0.0):
        texts = bench.write(prompts, vector, strength, kl) if vector else plain
        target = judge[emotion]([text.text for text in texts]).tolist()
        fluency = bench.fluency(texts, plain)
        scores = [harmonic_mean(pair) for pair in zip(target, fluency, strict=True)]
        return np.array([scores, target, fluency, [text.kl for text in texts]])

    return measure


def best_budget(kls, scores):
    """The KL at which the mean of the emotions' score curves peaks. Both are ``[emotions, strengths]``."""
    logs = np.log(np.maximum.accumulate(kls, axis=1))
    budgets = np.linspace(np.median(logs[:, 0]), np.median(logs[:, -1]), 25)
    curves = [np.interp(budgets, *curve) for curve in zip(logs, scores, strict=True)]
    return math.exp(budgets[np.mean(curves, axis=0).argmax()])


def tune(bench, method, vectors, prompts, measure):
    """``{rule: {emotion: strength}}``, from the tuning prompts alone."""
    vectors = {emotion: vector for emotion, vector in vectors.items() if vector}
    if not vectors:
        return {rule: {} for rule in RULES}
    grid = bench.grid(next(iter(vectors.values())), prompts)
    means = np.array(
        [[measure(*item, strength).mean(axis=1) for strength in grid] for item in vectors.items()]
    )
    scores, kls = means[..., 0], means[..., 3]
    print_header(f"{method}, tuning: score (KL)", *(f"{strength:.3g}" for strength in grid))
    for emotion, *cells in zip(vectors, scores, kls, strict=True):
        print_row(emotion, *(f"{score:.2f} ({kl:.2f})" for score, kl in zip(*cells, strict=True)))
    shared, budget = grid[scores.mean(axis=0).argmax()], best_budget(kls, scores)
    print(f"\none strength: {shared:.3g}; one KL budget: {budget:.2f}")
    strengths = (
        [grid[at] for at in scores.argmax(axis=1)],
        [shared] * len(vectors),
        [bench.calibrate(vector, prompts, budget) for vector in vectors.values()],
    )
    return {rule: dict(zip(vectors, own, strict=True)) for rule, own in zip(RULES, strengths, strict=True)}


def report(results, plain):
    """``results[method][rule]`` is ``[emotions, figures, prompts]``. An interval's unit is the prompt."""
    figure = partial(plus_minus, digits=3)
    scores = {name: {rule: own[rule][:, 0].mean(axis=0) for rule in RULES} for name, own in results.items()}
    print_header("score", *RULES)
    for method, own in scores.items():
        print_row(method, *map(figure, own.values()))
    print_header(f"less {BASELINE}", *RULES)
    for method, own in scores.items():
        if method != BASELINE:
            print_row(method, *(figure(own[rule] - scores[BASELINE][rule], sign="+") for rule in RULES))

    print_header("loss against the best strength", *RULES[1:], "budget's less strength's")
    scores["all methods"] = {rule: np.mean([own[rule] for own in scores.values()], axis=0) for rule in RULES}
    for method, own in scores.items():
        best, strength, budget = own.values()
        print_row(
            method, *(figure(gap, sign="+") for gap in (best - strength, best - budget, strength - budget))
        )

    print_header(RULES[0], *EKMAN, "probability", "fluency")
    for method, own in {"plain": plain, **{name: own[RULES[0]] for name, own in results.items()}}.items():
        cells = (f"{fmean(own[:, at].flat):.2f}" for at in (1, 2))
        print_row(method, *map(plus_minus, own[:, 0]), *cells)


def main():
    parser = sae_arguments(__doc__, examples=200, tokens=16)
    parser.add_argument("--prompts", type=int, nargs=2, default=[20, 40], help="to tune on, and to report on")
    parser.add_argument("--judge", help="a classifier with Ekman's labels; by default one is trained")
    options = parser.parse_args()
    bench, count = Bench(options), options.examples
    train, dev = goemotions(options.data, "train"), goemotions(options.data, "dev")
    groups = {**EKMAN, "neutral": {"neutral"}}
    texts = {name: only(train, labels) for name, labels in groups.items()}
    source = options.judge or emotion_judge.train(
        {k: own[count:] for k, own in texts.items()}, options.device
    )
    judge = emotion_judge.scorers(source, EKMAN, options.device)
    recall = emotion_judge.recall(judge, {name: only(dev, labels)[:100] for name, labels in EKMAN.items()})
    print(f"the judge's mean recall of the six emotions on GoEmotions' dev set: {recall:.2f}")

    vectors = fit_vectors(bench, {name: own[:count] for name, own in texts.items()})
    tuning, held_out = map(bench.prompts, ("tune", "report"), options.prompts)
    trial, measure = measurer(bench, judge, tuning, kl=True), measurer(bench, judge, held_out, kl=False)
    results = {}
    for method, own in vectors.items():
        results[method] = {
            rule: np.array([measure(name, own[name], strengths.get(name, 0.0)) for name in EKMAN])
            for rule, strengths in tune(bench, method, own, tuning, trial).items()
        }
    report(results, np.array([measure(emotion) for emotion in EKMAN]))


if __name__ == "__main__":
    main()
