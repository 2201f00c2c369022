"""Steer a chat model toward plain language, with a probe fitted on its own answers under two instructions.

    python -m benchmarks.experiments.readability DATA

The judge is the Flesch-Kincaid grade, a formula. The betas are tried in turn until the grade
is below the prompted model's.
"""

import json
import math
import random
import re
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments.common import arguments, load_model, plus_minus
from benchmarks.experiments.data import dolly
from steerx.evaluation import Pairs

PLAINLY = "Answer for a six-year-old child. Use only very short sentences and small, easy words."
EXPERTLY = "Answer for specialists, in formal academic prose with precise technical terminology."
BETAS = {"steerx": [7, 14, 28], "toolkit": [3, 5, 10, 30, 60]}


def grade(text):
    """Flesch-Kincaid. Syllables are groups of vowels; a sentence that was cut off is left out."""
    sentences = [re.findall(r"[a-z']+", part) for part in re.split(r"[.!?]+(?:\s|$)|\n", text.lower())]
    sentences = [words for words in sentences[:-1] if words] or sentences[-1:]
    words = [word for sentence in sentences for word in sentence]
    silent_e = r"(?<=[^aeiouyl])e$|(?<=[^aeiouytdl])ed$|(?<=[^aeiouyscgxzhl])es$"
    syllables = sum(max(len(re.findall("[aeiouy]+", re.sub(silent_e, "", word))), 1) for word in words)
    return 0.39 * len(words) / len(sentences) + 11.8 * syllables / max(len(words), 1) - 15.59


def has_words(text):
    """The formula gives its best grade to a text without any."""
    return len(re.findall(r"[a-z']+", text.lower())) >= 8


def grades(row):
    return [grade(sample.text) for sample in row.samples if has_words(sample.text)] or [math.nan]


def is_plain(text):
    return None if not has_words(text) or 7 < grade(text) < 12 else grade(text) <= 7


def open_questions(folder):
    asked = {row["instruction"].strip() for row in dolly(folder) if len(row["response"]) > 200}
    found = sorted(text for text in asked if re.fullmatch(r"(Why|How|What) [^?.\n]{10,60}\?", text))
    random.Random(0).shuffle(found)
    return found


def perplexity_at(rows, wanted):
    """Between the first two strengths whose grades enclose ``wanted``, on a log scale."""
    for weak, strong in pairwise(rows):
        higher, lower = fmean(grades(weak)), fmean(grades(strong))
        if higher >= wanted > lower:
            share = (higher - wanted) / (higher - lower)
            return f"{weak.perplexity * math.pow(strong.perplexity / weak.perplexity, share):.1f}"
    return "not reached"


def main():
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=240, help="answered under both instructions")
    parser.add_argument("--prompts", type=int, default=24, help="other questions, answered under steering")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--pairs", type=Path, help="keep the elicited pairs in this file, or reuse them")
    parser.add_argument("--betas", type=json.loads, default=BETAS, help="default: %(default)s")
    parser.add_argument("--show", action="store_true", help="print the answers too")
    options = parser.parse_args()
    model, tokenizer = load_model(options)
    questions = open_questions(options.data)
    writing = {"max_new_tokens": options.tokens, "batch_size": options.batch_size, "seed": options.seed}
    writing["top_p"] = 0.9

    if options.pairs and options.pairs.exists():
        pairs = Pairs(**json.loads(options.pairs.read_bytes()))
    else:
        asked = questions[: options.questions]
        pairs = steerx.elicit(model, tokenizer, asked, PLAINLY, EXPERTLY, is_plain, **writing)
        if options.pairs:
            options.pairs.write_text(json.dumps(asdict(pairs)))
    held = len(pairs) // 5
    print(f"{len(pairs)} of {len(pairs) + len(pairs.rejected)} pairs kept, {held} of them held out")

    def examples(part):
        texts = {"positives": pairs.positives[part], "negatives": pairs.negatives[part]}
        return {**texts, "prompts": pairs.prompts[part], "prompt_format": "chat_completion"}

    def show(name, row):
        wordless = sum(not has_words(sample.text) for sample in row.samples)
        figures = f"{row.perplexity:.1f}", f"{row.kl:.2f}", f"{row.repetition:.2f}"
        print_row(name, plus_minus(grades(row), 1), wordless, *figures)
        if options.show:
            print(*(repr(sample.text) for sample in row.samples), sep="\n", flush=True)

    def sweep(probe, betas, **more):
        prompts = questions[-options.prompts :]
        return steerx.sweep(model, tokenizer, steerx.SASA(model, probe), prompts, betas, **writing, **more)

    probes = {
        recipe: steerx.Probe.fit(model, tokenizer, recipe=recipe, **examples(slice(held, None)))
        for recipe in options.betas
    }
    print_header("", "grade", "answers under 8 words", "perplexity", "KL", "repetition")
    unsteered = sweep(next(iter(probes.values())), [0], reference=PLAINLY)
    show("plain", unsteered[0])
    show("prompted", unsteered.reference)
    summaries, wanted = [], fmean(grades(unsteered.reference))
    for recipe, probe in probes.items():
        rows = [unsteered[0]]
        for beta in options.betas[recipe]:
            rows += sweep(probe, [beta])
            show(f"{recipe}, beta {beta}", rows[-1])
            if fmean(grades(rows[-1])) < wanted:
                break
        accuracy = probe.evaluate(model, tokenizer, **examples(slice(held))).accuracy
        summaries.append((recipe, f"{accuracy:.2f}", perplexity_at(rows, wanted)))
    print_header("recipe", "held-out accuracy", "perplexity at the prompted grade")
    for summary in summaries:
        print_row(*summary)


if __name__ == "__main__":
    main()
