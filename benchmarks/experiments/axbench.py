"""AxBench's protocol on its ten-concept set, for SAELogits, DiffMean, steerx.fit and from_instruction.

python -m benchmarks.experiments.axbench DATA --sae SAE
python -m benchmarks.experiments.axbench DATA --model CHAT_MODEL --methods DiffMean fit instruction
"""

import json
from functools import cache
from statistics import fmean, harmonic_mean

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments.bench import SPLITS, Bench, instructions, sae_arguments, signatures
from benchmarks.experiments.common import plus_minus, zero_shot
from benchmarks.experiments.ratings import rate

PUBLIC = (
    "https://raw.githubusercontent.com/stanfordnlp/axbench/c49b770574d4598a347db7f01dd6b7d86ed6e113/"
    "axbench/concept10/prod_9b_l31_v1/generate/train_data.parquet"
)
TUNED = ("SAELogits", "DiffMean")  # AxBench chooses their strengths; the others come with their own


def concepts(folder):
    """``{concept: (its rows, the negative rows of its genre)}``. The texts are model-written."""
    if folder is None:
        from datasets import load_dataset

        rows = list(load_dataset("parquet", data_files=PUBLIC, split="train"))
    else:
        with open(folder / "axbench/concept10_9b_l31_train.jsonl", encoding="utf-8") as lines:
            rows = [json.loads(line) for line in lines]
    genres = {row["output_concept"]: row["concept_genre"] for row in rows if row["concept_id"] >= 0}
    return {
        concept: (
            [row for row in rows if row["output_concept"] == concept],
            [row for row in rows if row["concept_id"] < 0 and row["concept_genre"] == genre],
        )
        for concept, genre in genres.items()
    }


def dialogues(bench, classes):
    """The chat template's prefix, and each class's texts after it. AxBench reads all of those tokens."""
    tokenizer, options = bench.tokenizer, bench.options

    def dialogue(row):
        turns = {"user": row["input"][: options.characters], "assistant": row["output"][: options.characters]}
        if not bench.chat:
            return "\n".join(turns.values())
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        return text.removeprefix(tokenizer.decode(tokenizer.encode("")))  # raw texts get those tokens again

    prefix = dialogue({"input": "\0", "output": ""}).partition("\0")[0]
    return prefix, [[dialogue(row)[len(prefix) :] for row in rows[: options.examples]] for rows in classes]


def fitted(bench, concept, classes):
    """`steerx.fit`, on the examples as answers to their own instructions."""
    options = bench.options

    def example(row):
        question, answer = (row[name][: options.characters] for name in ("input", "output"))
        return (
            [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            if bench.chat
            else answer
        )

    texts = ([*map(example, rows[: options.examples])] for rows in classes)
    return steerx.fit(
        bench.model, bench.tokenizer, *texts, max_new_tokens=min(options.tokens, 40), seed=options.seed
    )


def instructed(bench, concept, classes):
    """`SteeringVector.from_instruction`, which sees no example."""
    instruction = f"Whatever is asked, bring this into your answer: {concept}."
    settings = {"max_new_tokens": min(bench.options.tokens, 40), "seed": bench.options.seed}
    return steerx.SteeringVector.from_instruction(bench.model, bench.tokenizer, instruction, **settings)


UNTUNED = {"fit": fitted, "instruction": instructed}


def scorer(bench):
    """From a concept and texts to each one's harmonic mean of three ratings, from 0 to 2."""
    options = bench.options
    entails = None if options.rater else zero_shot(options.nli, options.device)

    @cache
    def rating(criterion, field, subject, text):
        if options.rater:
            return rate(bench.rater, criterion, **{field: subject, "text": text})
        return round(2 * entails(f"This is about {subject}")([text])[0])

    def score(concept, text, plain):
        # One 0 makes the mean 0, so no further question is asked.
        fluency = round(2 * bench.fluency([text], plain)[0])
        present = fluency and rating("concept", "concept", concept, text.text)
        relevant = present and rating("relevance", "instruction", text.prompt.strip(), text.text)
        return harmonic_mean([fluency, present, relevant])

    return lambda concept, texts, plain: [score(concept, text, plain) for text in texts]


def main():
    parser = sae_arguments(__doc__, examples=72, tokens=128, needs_sae=False)
    parser.add_argument("--methods", nargs="+", choices=[*TUNED, *UNTUNED], default=[*TUNED, *UNTUNED])
    parser.add_argument("--concepts", type=int, help="run only the first so many")
    parser.add_argument("--prompts", type=int, default=5, help="for each concept and split")
    parser.add_argument("--characters", type=int, help="cut each turn of an example here, to be quick")
    parser.add_argument("--top", type=int, default=50, help="how many latents are judged")
    options = parser.parse_args()
    if "SAELogits" in options.methods and not options.sae:
        parser.error("SAELogits needs --sae; or leave it out of --methods")
    bench, count = Bench(options), options.prompts
    data = dict([*concepts(options.data).items()][: options.concepts])
    pools = [instructions(options.data, split, count * len(data)) for split in SPLITS]
    score, grid, results = scorer(bench), None, {name: [] for name in ("plain", *options.methods)}
    print_header("concept", *results, "latents")
    for at, (concept, classes) in enumerate(data.items()):
        tuning, held_out = (
            [text + "\n" * (not bench.chat) for text in pool[at :: len(data)]] for pool in pools
        )
        plain, vectors = bench.write(held_out), {}
        written = {"plain": plain}
        prefix, pair = dialogues(bench, classes)
        if {*TUNED} & {*results}:
            vectors["DiffMean"] = bench.diff_mean(*pair, prompts=prefix)
            grid = grid or bench.grid(vectors["DiffMean"], tuning)
        if "SAELogits" in results:
            vectors["SAELogits"] = bench.sae_logits(*pair, concept, prompts=prefix, top=options.top)
        for method in options.methods:
            if method in UNTUNED:
                control = UNTUNED[method](bench, concept, classes)
                written[method] = bench.write(held_out, control, control.strength)
            elif vector := vectors[method]:
                trials = {s: fmean(score(concept, bench.write(tuning, vector, s), plain)) for s in grid}
                written[method] = bench.write(held_out, vector, max(trials, key=trials.get))
        for method, own in results.items():  # where no latent fits, the texts are the plain model's
            own.append(fmean(score(concept, written.get(method, plain), plain)))
        print_row(
            concept, *(f"{own[-1]:.2f}" for own in results.values()), signatures(vectors.get("SAELogits"))
        )
    print_row("mean", *map(plus_minus, results.values()), "")


if __name__ == "__main__":
    main()
