"""What SASA gains at a fixed KL, with our probe and with the steerability toolkit's recipe.

python -m benchmarks.experiments.sentiment DATA --tune    compare our recipe's settings on the tuning split
python -m benchmarks.experiments.sentiment DATA           the defaults, on other examples and openings
"""

import re

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments.common import NLI, SST2, arguments, gain, load_model, zero_shot
from benchmarks.experiments.data import goemotions, only, openings, sentiment_classes
from steerx.hf.structure import Site, text_stack

HYPOTHESES = {"gratitude": "The writer is grateful.", "anger": "The writer is angry."}


def fits_to_tune(model):
    return {
        "shrinkage 0.3": {"shrinkage": 0.3},
        "shrinkage 0.7": {"shrinkage": 0.7},
        "shrinkage 0.95": {"shrinkage": 0.95},
        "0.7, last token": {"shrinkage": 0.7, "positions": "last"},
        "0.7, two thirds of the depth": {
            "shrinkage": 0.7,
            "site": Site("block_output", 2 * len(text_stack(model).blocks) // 3 - 1),
        },
    }


def classes(comments, attribute):
    if attribute == "sentiment":
        return sentiment_classes(comments)
    return [text for text, labels in comments if attribute in labels], only(comments, ["neutral"])


def main():
    parser = arguments(__doc__)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--only", default="", help="a pattern for the names of the fits to run")
    parser.add_argument("--attributes", nargs="+", default=["sentiment"], choices=["sentiment", *HYPOTHESES])
    parser.add_argument("--examples", type=int, nargs="+", default=[100, 1000], help="of each class")
    parser.add_argument("--prompts", type=int, default=160)
    parser.add_argument("--tokens", type=int, default=14)
    parser.add_argument("--kl", type=float, default=0.5)
    parser.add_argument("--judge", default=SST2, help="a sentiment classifier")
    parser.add_argument("--nli", default=NLI, help="the judge of the other attributes")
    options = parser.parse_args()
    model, tokenizer = load_model(options)
    train, dev = goemotions(options.data, "train"), goemotions(options.data, "dev")
    train = train[::-1] if options.tune else train  # examples are taken from the front
    prompts = openings("tune" if options.tune else "report", options.prompts)
    fits = fits_to_tune(model) if options.tune else {"steerx": {}, "toolkit": {"recipe": "toolkit"}}
    fits = {name: settings for name, settings in fits.items() if re.search(options.only, name)}
    writing = {"max_new_tokens": options.tokens, "chat": False, "seed": options.seed}
    writing["batch_size"] = options.batch_size
    nli = zero_shot(options.nli, options.device) if HYPOTHESES.keys() & options.attributes else None

    print_header(
        "attribute", "examples", "fit", "accuracy", "beta", "KL", "plain", "steered", "gain", "perplexity"
    )
    for attribute in options.attributes:
        source = options.judge if attribute == "sentiment" else nli(HYPOTHESES[attribute])
        judge, plain = steerx.Scorer(source, "POSITIVE", device=options.device), None
        for count in options.examples:
            for name, settings in fits.items():
                probe = steerx.Probe.fit(
                    model, tokenizer, *classes(train, attribute), max_examples=count, **settings
                )
                accuracy = probe.evaluate(
                    model, tokenizer, *classes(dev, attribute), max_examples=100
                ).accuracy
                sasa = steerx.SASA(model, probe)
                beta = steerx.calibrate(model, tokenizer, sasa, openings("tune", 32), options.kl, **writing)
                strengths = [beta] if plain else [0, beta]
                *first, row = steerx.sweep(
                    model, tokenizer, sasa, prompts, strengths, judge, include_prompt=True, **writing
                )
                plain = plain or first[0]
                figures = (f"{figure:.2f}" for figure in (accuracy, beta, row.kl, plain.score, row.score))
                perplexities = f"{plain.perplexity:.1f} to {row.perplexity:.1f}"
                print_row(attribute, count, name, *figures, gain(row, plain), perplexities)


if __name__ == "__main__":
    main()
