"""Time and memory at the usual size and at ten times it: python -m benchmarks.scale

The models are small and random, so that steerx's own costs show. Each job runs in a process of its own, after
a short warm-up, and its memory is how far it raises that process's peak. Nothing is downloaded.
"""

import argparse
import multiprocessing
import random
import resource
import string
import sys
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial

import torch
import transformers

import steerx
from benchmarks.common import print_header, print_row, start
from steerx.hf.structure import Site

WIDTH, DEPTH = 64, 2
WORDS = [first + second for first in string.ascii_lowercase for second in string.ascii_lowercase]


def texts(count, seed, length=12):
    """Random words, one token each. Seeds 0 and 1 draw on different parts of the vocabulary."""
    rng = random.Random(seed)
    return (
        " ".join(rng.choices(WORDS[seed * 100 :], k=rng.randint(length // 2, length))) for _ in range(count)
    )


class Jobs:
    def __init__(self):
        torch.manual_seed(0)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        self.tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
        sizes = {"vocab_size": len(words), "num_attention_heads": 4, "pad_token_id": 0}
        config = transformers.LlamaConfig(
            hidden_size=WIDTH,
            intermediate_size=2 * WIDTH,
            num_hidden_layers=DEPTH,
            max_position_embeddings=8192,
            eos_token_id=None,  # every text has its full length
            **sizes,
        )
        self.model = transformers.LlamaForCausalLM(config).eval()
        config = transformers.BertConfig(
            hidden_size=32, intermediate_size=64, num_hidden_layers=1, max_position_embeddings=128, **sizes
        )
        classifier = transformers.BertForSequenceClassification(config).eval(), self.tokenizer
        probe = steerx.Probe(torch.randn(WIDTH), 0.0, Site("block_output", DEPTH - 1))
        self.sasa = steerx.SASA(self.model, probe)
        self.fudge = steerx.FUDGE(self.model, self.tokenizer, classifier, label=1, top_k=3)
        self.vector = steerx.SteeringVector({0: torch.randn(WIDTH) / WIDTH})

    def fit(self, count, kind):
        kind.fit(self.model, self.tokenizer, texts(count // 2, 0), texts(count // 2, 1), progress=False)

    def complete(self, count):
        options = {"max_new_tokens": 4, "batch_size": 32, "progress": False}
        deque(steerx.complete(self.model, self.tokenizer, texts(count, 0), self.vector, **options), maxlen=0)

    def generate(self, tokens, processor=None, vector=False, **options):
        input_ids = torch.arange(5, 21)[None]
        with self.vector.apply(self.model) if vector else nullcontext():
            output = self.model.generate(
                input_ids,
                attention_mask=torch.ones_like(input_ids),
                logits_processor=[getattr(self, processor)] if processor else [],
                do_sample=True,
                max_new_tokens=tokens,
                **options,
            )
        assert output.shape[1] == input_ids.shape[1] + tokens

    def calls(self, count):
        routes = [{}, DECODE, {**DECODE, "optimize": True}]
        for call in range(count):
            self.generate(3, "sasa", vector=call % 2, **routes[call % 3])


DECODE = {"custom_generate": steerx.decode}
# name: (job, what is counted, the usual count)
CASES = {
    "Probe.fit": (partial(Jobs.fit, kind=steerx.Probe), "examples", 10_000),
    "SteeringVector.fit": (partial(Jobs.fit, kind=steerx.SteeringVector), "examples", 10_000),
    "complete, with a vector": (Jobs.complete, "prompts", 1000),
    "plain generate": (Jobs.generate, "tokens", 400),
    "vector": (partial(Jobs.generate, vector=True), "tokens", 400),
    "SASA, drop-in": (partial(Jobs.generate, processor="sasa"), "tokens", 400),
    "SASA, decode": (partial(Jobs.generate, processor="sasa", **DECODE), "tokens", 400),
    "FUDGE, decode": (partial(Jobs.generate, processor="fudge", **DECODE), "tokens", 400),
    "SASA and a vector, by every route": (Jobs.calls, "calls", 100),
}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(name, multiple, clock):
    """Seconds, and megabytes added to the peak."""
    job, _, count = CASES[name]
    jobs = Jobs()
    job(jobs, count // 10)
    memory, began = peak_megabytes(), clock()
    job(jobs, count * multiple)
    return clock() - began, peak_megabytes() - memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the jobs whose name contains this")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use one thread with it")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    start(torch.device("cpu"))
    print_header("job", "usual size", "1x, s", "10x, s", "ratio", "1x, MB", "10x, MB")
    for name, (_, unit, count) in CASES.items():
        if args.only in name:
            results = []
            for multiple in (1, 10):
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    results.append(process.submit(measure, name, multiple, clock).result())
            (short, low), (long, high) = results
            figures = f"{short:.2f}", f"{long:.1f}", f"{long / short:.1f}", f"{low:.0f}", f"{high:.0f}"
            print_row(name, f"{count:,} {unit}", *figures)


if __name__ == "__main__":
    main()
