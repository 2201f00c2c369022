"""How closely `calibrate` meets its budget on fresh prompts, and what each budget buys.

python -m benchmarks.experiments.calibration DATA
"""

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments.common import SST2, arguments, gain, load_model
from benchmarks.experiments.data import goemotions, openings, sentiment_classes


def main():
    parser = arguments(__doc__)
    parser.add_argument("--controls", nargs="+", default=["vector", "all-layer vector", "SASA"])
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.1, 0.3, 1.0])
    parser.add_argument("--examples", type=int, default=200, help="of each class")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--judge", default=SST2)
    options = parser.parse_args()
    model, tokenizer = load_model(options)
    classes = [texts[: options.examples] for texts in sentiment_classes(goemotions(options.data, "train"))]
    makers = {
        "vector": lambda: steerx.SteeringVector.fit(model, tokenizer, *classes),
        "all-layer vector": lambda: steerx.SteeringVector.fit(model, tokenizer, *classes, "all"),
        "SASA": lambda: steerx.SASA(model, steerx.Probe.fit(model, tokenizer, *classes)),
    }
    writing = {"max_new_tokens": 24, "chat": False, "batch_size": options.batch_size, "seed": options.seed}
    known, fresh = openings("tune", 32), openings("report", options.prompts)
    print_header("control", "budget", "strength", "KL on fresh prompts", "gain", "perplexity", "repetition")
    for name in options.controls:
        control = makers[name]()
        strengths = [
            steerx.calibrate(model, tokenizer, control, known, kl, **writing) for kl in options.budgets
        ]
        plain, *rows = steerx.sweep(
            model, tokenizer, control, fresh, [0, *strengths], options.judge, include_prompt=True, **writing
        )
        for kl, row in zip(options.budgets, rows, strict=True):
            met, ratio = f"{row.kl:.3f} ({row.kl / kl - 1:+.0%})", f"{row.perplexity / plain.perplexity:.2f}x"
            print_row(name, kl, f"{row.strength:.3g}", met, gain(row, plain), ratio, f"{row.repetition:.2f}")


if __name__ == "__main__":
    main()
