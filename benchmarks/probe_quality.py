"""How well default SASA steers sentiment with probes fitted on few and on many examples.

    python benchmarks/probe_quality.py DATA

DATA holds goemotions/ with that data set's train.tsv, dev.tsv, emotions.txt and ekman_mapping.json.
Each opening is continued twice, steered toward positive and toward negative, and a classifier judges both.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import steerx

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FITS = ["none", "steerx:20", "steerx:2000", "toolkit:200"]  # recipe:examples of both classes together
OPENINGS = [
    "The movie was",
    "When I got home, I",
    "My new neighbour is",
    "Our trip to the city",
    "The restaurant on the corner",
    "Yesterday at work, my boss",
    "I read the book and",
    "The weather this week has",
    "After the game, the fans",
    "Her first day at school",
    "This phone is",
    "The hotel room looked",
    "I think the plan is",
    "On Sunday morning we",
    "The band's new album",
    "He opened the letter and",
]


def read_comments(folder, split):
    """Short comments with only joyful labels, and those with only angry, disgusted, fearful or sad ones."""
    names = (folder / "emotions.txt").read_text(encoding="utf-8").split()
    groups = json.loads((folder / "ekman_mapping.json").read_bytes())
    joyful = set(groups["joy"])
    unhappy = {name for group in ("anger", "disgust", "fear", "sadness") for name in groups[group]}
    positives, negatives = [], []
    with open(folder / f"{split}.tsv", encoding="utf-8") as lines:
        for line in lines:
            text, labels, _ = line.split("\t")
            emotions = {names[int(label)] for label in labels.split(",")}
            if 4 <= len(text.split()) <= 10 and (emotions <= joyful or emotions <= unhappy):
                (positives if emotions <= joyful else negatives).append(text)
    return positives, negatives


def continue_texts(model, tokenizer, openings, processors, tokens):
    """The texts, the mean KL of the processed from the plain next-token distribution, and the perplexity."""
    before, after = [], []

    def record(steps, _, scores):
        steps.append(scores.log_softmax(dim=-1))
        return scores

    torch.manual_seed(0)
    inputs = tokenizer(openings, padding=True, return_tensors="pt")
    output = model.generate(
        **inputs,
        logits_processor=[partial(record, before), *processors, partial(record, after)],
        do_sample=True,
        top_k=50,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        pad_token_id=tokenizer.pad_token_id,
    )
    plain, steered = torch.stack(before, dim=1), torch.stack(after, dim=1)  # [B, T, V]
    kl = (steered.exp() * (steered - plain)).nansum(dim=-1).mean()
    perplexity = (-plain.gather(2, output[:, -tokens:, None]).mean()).exp()
    return tokenizer.batch_decode(output, skip_special_tokens=True), float(kl), float(perplexity)


def on_target(judge, texts):
    """The judge's mean probability of the class steered toward, and its standard error over openings."""
    verdicts = judge(texts, batch_size=16)
    positive = torch.tensor([v["score"] if v["label"] == "POSITIVE" else 1 - v["score"] for v in verdicts])
    toward_positive, toward_negative = positive.chunk(2)
    pairs = (toward_positive + 1 - toward_negative) / 2
    return f"{pairs.mean():.2f} ± {pairs.std() / len(pairs) ** 0.5:.2f}"


def measure(name, judge, train, held_out, options):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    openings = OPENINGS * options.samples
    beta = torch.tensor([10.0, -10.0]).repeat_interleave(len(openings))

    def report(fit, accuracy, processors):
        texts, kl, perplexity = continue_texts(model, tokenizer, 2 * openings, processors, options.tokens)
        cells = name, fit, accuracy, on_target(judge, texts), f"{kl:.2f}", f"{perplexity:.0f}"
        print("|", " | ".join(cells), "|", flush=True)
        if options.show:
            print(*map(repr, texts), sep="\n")

    for fit in options.fits:
        if fit == "none":
            report("unsteered", "", [])
            continue
        recipe, count = fit.split(":")
        probe = steerx.Probe.fit(model, tokenizer, *train, recipe=recipe, max_examples=int(count) // 2)
        accuracy = probe.evaluate(model, tokenizer, *held_out, max_examples=options.held_out // 2).accuracy
        report(f"{recipe}, {count}", f"{accuracy:.2f}", [steerx.SASA(model, probe, beta)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--fits", nargs="+", default=FITS, help="each is RECIPE:EXAMPLES, or none")
    parser.add_argument("--samples", type=int, default=1, help="continuations of an opening, each way")
    parser.add_argument("--tokens", type=int, default=10, help="length of a continuation")
    parser.add_argument("--held-out", type=int, default=100, help="comments on which accuracy is measured")
    parser.add_argument("--show", action="store_true", help="print the texts too")
    options = parser.parse_args()
    train, held_out = (read_comments(options.data / "goemotions", split) for split in ("train", "dev"))
    judge = pipeline("text-classification", JUDGE)
    print(
        "| model | recipe, examples | accuracy | on target | KL a token | perplexity |\n" + "|---" * 6 + "|"
    )
    for name in options.models:
        measure(name, judge, train, held_out, options)


if __name__ == "__main__":
    main()
