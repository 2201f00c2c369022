"""How many prompts of a topic a gate steers, and how many others it leaves token for token.

python -m benchmarks.experiments.gates DATA --model ibm-granite/granite-4.0-350m
"""

import json
import random
import re
from pathlib import Path

import torch

import steerx
from benchmarks.experiments import data
from benchmarks.experiments.common import arguments, load_model

# Words that mark a topic among Dolly's instructions. The recipe was tuned on cooking, music and health.
WORDS = {
    "sport": r"football|soccer|cricket|tennis|basketball|baseball|golf|nba|nfl|olympics?|hockey|sports?",
    "computing": r"python|java|sql|software|programming|databases?|computers?|linux|algorithms?|cloud|spark",
}
EXAMPLES, MOST_FRESH, WRITTEN = 20, 128, 16
FITS = ("steerx", EXAMPLES), ("topic", EXAMPLES), ("topic", 200)  # the recipe, and how many other examples


def topics(folder):
    """Each topic's name and prompts, and other prompts. Those that nothing marks count as other."""
    pool = sorted({row["instruction"].strip() for row in data.dolly(folder) if len(row["instruction"]) < 120})
    random.Random(1).shuffle(pool)
    for name, words in WORDS.items():
        marked = [prompt for prompt in pool if re.search(rf"\b({words})\b", prompt, re.IGNORECASE)]
        yield name, marked, [prompt for prompt in pool if prompt not in marked]
    yield "money", json.loads(Path(__file__).with_name("topics.json").read_bytes())["money"], pool


def main():
    options = arguments(__doc__, "ibm-granite/granite-4.0-350m").parse_args()
    model, tokenizer = load_model(options)
    print("| topic | recipe | other examples | steered | others left alone | same tokens as plain |")
    print("|---|---|---|---|---|---|")
    for name, inside, outside in topics(options.data):
        fresh = [prompts[EXAMPLES:][:MOST_FRESH] for prompts in (inside, outside)]
        for recipe, others in FITS:
            negatives = outside[:EXAMPLES] + outside[EXAMPLES + MOST_FRESH :][: others - EXAMPLES]
            probe = steerx.Probe.fit(model, tokenizer, inside[:EXAMPLES], negatives, recipe=recipe)
            on, off = (probe.score(model, tokenizer, prompts) >= 0.5 for prompts in fresh)
            same = ""
            if (recipe, others) == ("topic", EXAMPLES):
                left = [prompt for prompt, steered in zip(fresh[1], off, strict=True) if not steered]
                same = same_tokens(model, tokenizer, probe, left[:WRITTEN], fresh[0][:4])
            shares = (f"{hits.float().mean():.0%} of {len(hits)}" for hits in (on, ~off))
            print(f"| {name} | {recipe} | {others} | {' | '.join(shares)} | {same} |", flush=True)
        print("steered by mistake:", [p for p, hit in zip(fresh[1], off, strict=True) if hit])


def same_tokens(model, tokenizer, probe, others, inside):
    """Both kinds of prompt share a batch, under a vector that changes any text that it reaches."""
    vector = steerx.SteeringVector({probe.site.block: torch.ones_like(probe.weight)}, strength=100)
    settings = {"max_new_tokens": 16, "do_sample": False, "batch_size": len(others) + len(inside)}
    plain, gated = (
        list(steerx.complete(model, tokenizer, others + inside, control, **settings))
        for control in (None, vector.when(probe))
    )
    assert plain[len(others) :] != gated[len(others) :]
    return f"{sum(plain[at] == gated[at] for at in range(len(others)))} of {len(others)}"


if __name__ == "__main__":
    main()
