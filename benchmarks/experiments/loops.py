"""How often saved controls repeat themselves in longer texts, at several strengths.

python -m benchmarks.experiments.loops --controls FOLDER/head.safetensors --strengths 0 5 10
"""

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments.common import SST2, arguments, load_model, plus_minus
from benchmarks.experiments.data import openings
from benchmarks.experiments.heads import classifier
from steerx.evaluation.answering import repetition

LOOPING = 0.2  # of a text's trigrams


def main():
    parser = arguments(__doc__)
    parser.add_argument("--controls", nargs="+", required=True)
    parser.add_argument("--strengths", nargs="+", type=float, default=[0, 5, 10])
    parser.add_argument("--texts", type=int, default=160)
    parser.add_argument("--tokens", type=int, default=40)
    options = parser.parse_args()
    model, tokenizer = load_model(options)
    judge = classifier(SST2, "POSITIVE", options, True)[1]
    writing = {"max_new_tokens": options.tokens, "batch_size": options.batch_size, "seed": options.seed}
    print_header("control", "strength", "positive", "repetition", "texts that loop", "the most repetitive")
    for path in options.controls:
        control = steerx.load(path, model, tokenizer)
        for strength in options.strengths:
            steering, prompts = control.with_strength(strength), openings("report", options.texts)
            texts = list(steerx.complete(model, tokenizer, prompts, steering, **writing))
            shares = [repetition(text.ids) for text in texts]
            figures = (
                plus_minus(judge(texts)),
                plus_minus(shares, 3),
                sum(share > LOOPING for share in shares),
            )
            print_row(type(control).__name__, strength, *figures, repr(texts[shares.index(max(shares))].text))


if __name__ == "__main__":
    main()
