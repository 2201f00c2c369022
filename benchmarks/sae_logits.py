"""The peak memory of SAELogits' ranking statistics, on a random SAE."""

import argparse
import resource
import sys

import torch

import steerx
from steerx.hf.structure import Site
from steerx.saelogits import latent_statistics, rank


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", choices=["memory"])
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--latents", type=int, default=131_072)
    parser.add_argument("--width", type=int, default=16, help="narrow by default, to be quick")
    parser.add_argument("--activation", choices=["jumprelu", "topk", "relu"], default="jumprelu")
    memory(parser.parse_args())


if __name__ == "__main__":
    main()
