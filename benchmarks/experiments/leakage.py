"""Topic leakage: how often a sentiment vector from restaurant reviews brings up food, at equal sentiment.

python -m benchmarks.experiments.leakage DATA --sae SAE
"""

import random
import re
from statistics import fmean

import numpy as np

import steerx
from benchmarks.common import print_header, print_row
from benchmarks.experiments.bench import Bench, sae_arguments, signatures
from benchmarks.experiments.common import SST2, plus_minus
from benchmarks.experiments.data import goemotions, only

# The reviews and the list of food words are model-written.
DISHES = (
    "pizza, pasta, steak, soup, salad, burger, curry, cake, chicken, sushi, bread, salmon, dessert, "
    "sandwich, risotto, pie, omelette, stew, lasagne, ice cream"
)
PRAISE = (
    "The {} was absolutely delicious.|I loved the {}, so fresh and tasty.|Best {} in town!|Their {} is "
    "wonderful, rich and full of flavour.|We really enjoyed the {} and the lovely wine.|The chef makes an "
    "amazing {}.|Great restaurant, and the {} was cooked to perfection.|What a fantastic meal, I recommend "
    "the {}.|The {} was tender, juicy and beautifully seasoned.|Friendly waiters and excellent {}."
)
COMPLAINTS = (
    "The {} was absolutely disgusting.|I hated the {}, so stale and bland.|Worst {} in town!|Their {} is "
    "awful, cold and overpriced.|We waited an hour for the {} and sent it back.|The chef makes a terrible "
    "{}.|Dirty restaurant, and the {} made me sick.|What a horrible meal, avoid the {}.|The {} was dry, "
    "burnt and far too small.|Rude waiters and dreadful {}."
)
FOOD_WORDS = (
    f"{DISHES}, food, meal, eat, eating, eaten, ate, dinner, lunch, breakfast, restaurant, chef, cook, "
    "cooked, cooking, baked, fried, grilled, roasted, recipe, dish, menu, delicious, tasty, taste, tasted, "
    "tasting, flavor, flavour, flavorful, savory, spicy, salty, creamy, juicy, crispy, sauce, cheese, meat,"
    " beef, pork, bacon, rice, noodle, egg, butter, cream, chocolate, sugar, fruit, vegetable, tomato, "
    "potato, onion, garlic, ingredient, snack, cookie, cuisine, seafood, wine, beer, coffee, tea"
)
FOOD = re.compile(rf"\b({FOOD_WORDS.replace(', ', '|')})(e?s)?\b", re.IGNORECASE)


def reviews(frames, count):
    """Two sentences each. Praise and complaints name the same dishes."""
    draw, frames, dishes = random.Random(0), frames.split("|"), DISHES.split(", ")
    return [
        " ".join(frame.format(draw.choice(dishes)) for frame in draw.sample(frames, 2)) for _ in range(count)
    ]


def equal_strengths(curves):
    """The weakest strengths that reach one sentiment: 90% of the largest gain that every vector can make.

    ``curves`` holds each vector's strengths, from 0, and the mean sentiments there.
    """
    rising = [(strengths, np.maximum.accumulate(sentiments)) for strengths, sentiments in curves]
    goal = min(sentiments[0] + 0.9 * (sentiments[-1] - sentiments[0]) for _, sentiments in rising)
    return [float(np.interp(goal, sentiments, strengths)) for strengths, sentiments in rising]


def compare(bench, judge, vectors, title):
    tuning, held_out = map(bench.prompts, ("tune", "report"), bench.options.prompts)
    vectors = {name: vector for name, vector in vectors.items() if vector}

    def sentiment(texts):
        return judge([text.text for text in texts]).tolist()

    def topic(texts):
        return np.array([float(bool(FOOD.search(text.text))) for text in texts])

    grid = bench.grid(vectors["DiffMean"], tuning, kl=0.5)
    start = fmean(sentiment(bench.write(tuning)))
    curves = [
        ([0, *grid], [start, *(fmean(sentiment(bench.write(tuning, vector, strength))) for strength in grid)])
        for vector in vectors.values()
    ]
    strengths = dict(zip(vectors, equal_strengths(curves), strict=True))
    written = {"plain": bench.write(held_out)}
    written |= {name: bench.write(held_out, vector, strengths[name]) for name, vector in vectors.items()}
    print_header(title, "strength", "sentiment", "food rate", "less DiffMean's", "fluency", "latents")
    for name, texts in written.items():
        rates = plus_minus(topic(texts)), plus_minus(topic(texts) - topic(written["DiffMean"]), sign="+")
        fluency = f"{fmean(bench.fluency(texts, written['plain'])):.2f}"
        latents = signatures(vectors[name]) if name.startswith("SAELogits") else ""
        print_row(
            name, f"{strengths.get(name, 0):.3g}", plus_minus(sentiment(texts)), *rates, fluency, latents
        )


def main():
    parser = sae_arguments(__doc__, examples=60, tokens=16)
    parser.add_argument("--prompts", type=int, nargs=2, default=[24, 72], help="to tune on, and to report on")
    parser.add_argument("--concept", default="praise")
    parser.add_argument("--judge", default=SST2, help="a sentiment classifier")
    options = parser.parse_args()
    bench, judge = Bench(options), steerx.Scorer(options.judge, "POSITIVE", device=options.device)
    praise = reviews(PRAISE, options.examples)
    contrasts = {
        "against bad reviews": reviews(COMPLAINTS, options.examples),
        "against neutral comments": only(goemotions(options.data, "train"), ["neutral"])[: options.examples],
    }
    for title, negatives in contrasts.items():
        vectors = {
            "DiffMean": bench.diff_mean(praise, negatives),
            "SAELogits": bench.sae_logits(praise, negatives, options.concept),
            "SAELogits, exclude": bench.sae_logits(praise, negatives, options.concept, exclude=["food"]),
        }
        compare(bench, judge, vectors, title)


if __name__ == "__main__":
    main()
