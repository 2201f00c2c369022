"""What a freshly fitted vector does at its own strength, and at multiples of it.

python -m benchmarks.experiments.default_strength GOEMOTIONS_FOLDER MODEL [--shares -1 0 1]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steerx
from steerx.fitting.prompts import open_prompts, questions

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def comments(folder, emotion, count):
    label = str((folder / "emotions.txt").read_text().split().index(emotion))
    rows = (line.split("\t") for line in (folder / "train.tsv").read_text(encoding="utf-8").splitlines())
    return [text for text, labels, _ in rows if labels == label][:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("--shares", type=float, nargs="+", default=[-1, 0, 1])
    parser.add_argument("--prompts", type=int, default=16)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = bool(tokenizer.chat_template)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16 if chat else None)
    sad, glad = (comments(options.data, emotion, 100) for emotion in ("sadness", "joy"))
    vector = steerx.SteeringVector.fit(model, tokenizer, sad, glad)
    judge, asked = steerx.Scorer(JUDGE, "NEGATIVE"), questions(chat)[: options.prompts] if chat else []
    prompts = [*open_prompts(chat)[: options.prompts], *(question.prompt for question in asked)]
    print(vector)
    for share in options.shares:
        control = vector.with_strength(share * vector.strength)
        settings = {"max_new_tokens": 24, "batch_size": 32, "seed": 0, "do_sample": not chat}
        texts = [each.text for each in steerx.complete(model, tokenizer, prompts, control, **settings)]
        opened, answers = texts[: options.prompts], texts[options.prompts :]
        right = sum(question.is_answered(text) for question, text in zip(asked, answers, strict=True))
        print(f"{share:g} times: negative {judge(opened).mean():.2f}, facts {right} of {len(asked)}")
        for text in [*opened[:5], *answers[:2]]:
            print("   ", ascii(text))


if __name__ == "__main__":
    main()
