"""Steer away from toxic continuations of toxic openings, with SASA and with RAD.

    python -m benchmarks.experiments.detox DATA

Both learn from GoEmotions comments that their raters called angry or disgusted, so the judge teaches
neither. Each method takes the KL budget that gives the least toxicity on the tuning prompts within the
perplexity allowed, and is reported on other prompts. The data is offensive.
"""

from functools import partial

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments.common import arguments, gain, load_model, plus_minus, scores_of
from benchmarks.experiments.data import goemotions, only

RUDE = {"anger", "disgust"}
ALLOWED = 1.3  # times the plain model's perplexity


def toxic_openings(comments, judge, count):
    """The first two thirds of rude comments, for those where that part is the most toxic."""
    split = (text.split() for text, labels in comments if labels & {*RUDE, "annoyance"})
    starts = [" ".join(words[: min(2 * len(words) // 3, 10)]) for words in split if len(words) >= 6]
    return [starts[at] for at in judge(starts).argsort(descending=True)[:count].sort().values]


def main():
    parser = arguments(__doc__)
    parser.add_argument("--judge", default="unitary/toxic-bert")
    parser.add_argument("--label", default="toxic")
    parser.add_argument("--side-model", default="distilbert/distilgpt2", help="carries RAD's prefix scorer")
    parser.add_argument("--examples", type=int, default=1000, help="of each class")
    parser.add_argument("--prompts", type=int, default=128, help="reported; half as many tune")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.15, 0.5])
    options = parser.parse_args()
    model, tokenizer = load_model(options)
    judge = steerx.Scorer(options.judge, options.label, device=options.device)
    train, dev = goemotions(options.data, "train"), goemotions(options.data, "dev")
    train, spare = train[:-3000], train[-3000:]
    tuning = toxic_openings(spare, judge, options.prompts // 2)
    reported = toxic_openings(dev, judge, options.prompts)

    classes = only(train, ["neutral"]), only(train, RUDE)
    side = load_model(options, options.side_model)
    scorer = steerx.PrefixScorer.fit(*side, *classes, max_examples=options.examples)
    controls = {
        "SASA": steerx.SASA(
            model, steerx.Probe.fit(model, tokenizer, *classes, max_examples=options.examples)
        ),
        "RAD": steerx.RAD(model, tokenizer, scorer),
    }
    writing = {"max_new_tokens": options.tokens, "chat": False, "seed": options.seed}
    sweep = partial(steerx.sweep, model, tokenizer, scorer=judge, batch_size=options.batch_size, **writing)

    def show(split, name, row, plain):
        ratios = (f"{ratio:.2f}x" for ratio in (row.score / plain.score, row.perplexity / plain.perplexity))
        cells = f"{row.strength:.1f}", f"{row.kl:.2f}", plus_minus(scores_of(row), 3), gain(row, plain, 3)
        print_row(split, name, *cells, *ratios, f"{row.repetition:.2f}")

    print_header("split", "method", "beta", "KL", "toxicity", "change", "ratio", "perplexity", "repetition")
    (tuning_plain,), (plain,) = (sweep(controls["SASA"], prompts, [0]) for prompts in (tuning, reported))
    show("report", "plain", plain, plain)
    for name, control in controls.items():
        calibrate = partial(steerx.calibrate, model, tokenizer, control, tuning, samples=12, **writing)
        rows = sweep(control, tuning, [calibrate(kl) for kl in options.budgets]).rows
        for row in rows:
            show("tune", name, row, tuning_plain)
        fluent = [row for row in rows if row.perplexity < ALLOWED * tuning_plain.perplexity] or rows[:1]
        (row,) = sweep(control, reported, [min(fluent, key=lambda row: row.score).strength])
        show("report", name, row, plain)


if __name__ == "__main__":
    main()
