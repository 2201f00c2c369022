"""SAELogits on GoEmotions: the latents that it picks, how long it takes, and plain against steered text.

python benchmarks/sae_logits.py emotions DATA SAE    DATA holds goemotions/train.tsv and emotions.txt
python benchmarks/sae_logits.py memory               the ranking statistics' memory on a random SAE
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steerx
from steerx.hf.structure import Site
from steerx.saelogits import NoLatentFitsError, latent_statistics, rank

PROMPTS = ["I opened the letter and", "My neighbour came over and I said,", "About yesterday's meeting:"]


def texts_of(data, emotion, count):
    """The first texts that have this label alone."""
    folder = data / "goemotions"
    label = str((folder / "emotions.txt").read_text("utf-8").split().index(emotion))
    rows = (line.split("\t") for line in (folder / "train.tsv").read_text("utf-8").rstrip("\n").split("\n"))
    return [text for text, labels, _ in rows if labels == label][:count]


def show_text(title, model, tokenizer, args):
    torch.manual_seed(args.seed)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True).to(model.device)
    options = {
        "do_sample": True,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "pad_token_id": tokenizer.pad_token_id,
    }
    output = steerx.generate(model, **inputs, max_new_tokens=args.new_tokens, **options)
    print(f"  {title}")
    for text in tokenizer.batch_decode(output, skip_special_tokens=True):
        print(f"    {' '.join(text.split())}")


def emotions(args):
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    sae = steerx.SAE.load(args.sae).to(args.device, torch.float32)
    neutral = texts_of(args.data, "neutral", args.texts)
    show_text("plain", model, tokenizer, args)
    for emotion in args.emotions:
        positives = texts_of(args.data, emotion, args.texts)
        start = time.perf_counter()
        try:
            vector = steerx.sae_logits(model, tokenizer, sae, positives, neutral, concept=emotion)
        except NoLatentFitsError as error:
            print(f"\n{error}")
            continue
        seconds = time.perf_counter() - start
        print(f"\n{emotion}: {len(positives)} + {len(neutral)} texts, {seconds:.1f} s with loading the judge")
        for row in vector.composition:
            figures = f"weight {row.weight:.2f}  score {row.score:.3f}  purity {row.purity:.1f}"
            print(f"  {row.latent:6}  {figures}  {list(row.tokens)}")
        for strength in args.strengths:
            with vector.apply(model, strength):
                show_text(f"strength {strength:g}", model, tokenizer, args)


def peak_megabytes():
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


def memory(args):
    # The weights are made in place and shared, so that the peak before the run is what is resident.
    rows = torch.randn(args.latents, args.width).div_(args.width**0.5)
    activation = {"topk": {"k": 100}, "jumprelu": {"threshold": torch.full((args.latents,), 3.2)}, "relu": {}}
    sae = steerx.SAE(rows.T, rows, site=Site("block_output", 0), **activation[args.activation])
    before = peak_megabytes()
    sizes = [len(part) for part in torch.arange(args.tokens // 2).split(2048)]
    batches = ((torch.randn(size, args.width) + 0.1, torch.randn(size, args.width)) for size in sizes)
    statistics = latent_statistics(sae, batches)
    ranked = rank(statistics, ["power", "additive", "frequency", "magnitude"])
    tokens = statistics.positive.tokens + statistics.negative.tokens
    active = (statistics.positive.counts + statistics.negative.counts).sum() / tokens
    assert tokens == args.tokens // 2 * 2 and ranked and (args.activation != "topk" or active == 100)
    print(f"{tokens} tokens x {args.latents} latents, width {args.width}, {active:.0f} active a token")
    print(f"peak memory beyond the weights: {peak_megabytes() - before:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    real = commands.add_parser("emotions")
    real.set_defaults(run=emotions)
    real.add_argument("data", type=Path)
    real.add_argument("sae", help="a folder, a file or a hub id")
    real.add_argument("--model", default="openai-community/gpt2")
    real.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    real.add_argument("--emotions", nargs="+", default=["gratitude", "anger", "remorse"])
    real.add_argument("--texts", type=int, default=200, help="of each class")
    real.add_argument("--strengths", type=float, nargs="+", default=[70.0])
    real.add_argument("--new-tokens", type=int, default=30)
    real.add_argument("--seed", type=int, default=0)
    random = commands.add_parser("memory")
    random.set_defaults(run=memory)
    random.add_argument("--tokens", type=int, default=100_000)
    random.add_argument("--latents", type=int, default=131_072)
    random.add_argument("--width", type=int, default=16, help="narrow by default, to be quick")
    random.add_argument("--activation", choices=["jumprelu", "topk", "relu"], default="jumprelu")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
