"""The four rankings, Power over alpha, and ensembles: how many relevant latents each finds, and how pure.

python -m benchmarks.experiments.rankings DATA --sae SAE
"""

from statistics import fmean

from benchmarks.common import print_header, print_row
from benchmarks.experiments.bench import SPLITS, Bench, sae_arguments
from benchmarks.experiments.common import plus_minus
from benchmarks.experiments.data import EKMAN, goemotions, only
from steerx.saelogits import Power, Statistics, describe, extract, latent_statistics, rank

CONCEPTS = {**EKMAN, "gratitude": {"gratitude"}, "remorse": {"remorse"}}
TOP, BASELINE = 50, "Power(1)"
RANKINGS = {
    **{name: (name, TOP) for name in ("frequency", "magnitude", "additive")},
    **{f"Power({alpha})": (Power(alpha), TOP) for alpha in (0.05, 0.25, 0.5, 1, 2, 20)},
    "Power(0.05) and Power(20)": ([Power(0.05), Power(20)], TOP),
    "Power(0.25) and Power(1)": ([Power(0.25), Power(1)], TOP),
    "all four": (["power", "additive", "frequency", "magnitude"], TOP),
    "Power(1), top 100": (Power(1), 2 * TOP),  # as many candidates as an ensemble of two may have
}


def firing(bench, texts):
    """One class's totals. The pass needs a second class, which gets as few texts as it takes."""
    states = extract(bench.model, bench.tokenizer, bench.sae, texts, texts[:2], **bench.transfer)
    return latent_statistics(bench.sae, states).positive


def relevance(bench, concept, candidates):
    """Whether each candidate means the concept. Each is judged alone, so no ranking affects another."""
    if bench.options.picker:
        return [bool(bench.picker(concept, [row]).keep) for row in candidates]
    return [fit >= bench.picker.threshold for fit in bench.picker.fits(concept, candidates)]


def found_by(bench, concept, statistics, relevant):
    """Each ranking's candidates, and the relevant among them. ``relevant`` keeps the verdicts by latent."""
    ranked = {name: rank(statistics, ranking, top=top) for name, (ranking, top) in RANKINGS.items()}
    union = {latent: score for scores in ranked.values() for latent, score in scores.items()}
    candidates = describe(bench.model, bench.tokenizer, bench.sae, statistics, union, **bench.transfer)
    new = [row for row in candidates if row.latent not in relevant]
    relevant.update(zip((row.latent for row in new), relevance(bench, concept, new), strict=True))
    own = {name: [row for row in candidates if row.latent in scores] for name, scores in ranked.items()}
    return {name: (rows, [row for row in rows if relevant[row.latent]]) for name, rows in own.items()}


def print_table(split, concepts):
    """An interval's unit is the concept."""
    print_header(
        f"{split} split", "candidates", "relevant", f"less {BASELINE}", "their purity", "concepts with none"
    )
    for name in RANKINGS:
        candidates, relevant = zip(*(found[name] for found in concepts), strict=True)
        counts = [len(rows) for rows in relevant]
        gaps = [count - len(found[BASELINE][1]) for count, found in zip(counts, concepts, strict=True)]
        purities = [fmean(row.purity for row in rows) for rows in relevant if rows]
        figures = plus_minus(counts, 1), plus_minus(gaps, 1, "+"), plus_minus(purities, 0) if purities else ""
        print_row(name, f"{fmean(map(len, candidates)):.0f}", *figures, counts.count(0))


def main():
    options = sae_arguments(__doc__, examples=150).parse_args()
    bench, comments = Bench(options), goemotions(options.data, "train")
    verdicts = {concept: {} for concept in CONCEPTS}
    for at, split in enumerate(SPLITS):
        part = slice(at * options.examples, (at + 1) * options.examples)
        neutral, concepts = firing(bench, only(comments, ["neutral"])[part]), []
        for concept, labels in CONCEPTS.items():
            statistics = Statistics(firing(bench, only(comments, labels)[part]), neutral)
            concepts.append(found_by(bench, concept, statistics, verdicts[concept]))
        print_table(split, concepts)


if __name__ == "__main__":
    main()
