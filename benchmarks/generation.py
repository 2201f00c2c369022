"""Time a token of SASA by each route, beside plain generation and the toolkit's algorithm.

python -m benchmarks.generation
python -m benchmarks.generation --device cuda --random llama-3b
"""

import argparse
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import resources
from pathlib import Path

import torch
import transformers

import steerx
from benchmarks import common
from benchmarks.baselines import ToolkitSASA
from steerx.hf.structure import Site

MODELS = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
RANDOM = {
    "llama-3b": dict(zip(_SIZES, (128256, 3072, 8192, 28, 24), strict=True), num_key_value_heads=8),
    "llama-tiny": dict(zip(_SIZES, (1024, 64, 128, 2, 4), strict=True), num_key_value_heads=2),
}
DECODE = {"custom_generate": steerx.decode}
ROUTES = {"drop-in": {}, "decode": DECODE, "optimize": {**DECODE, "optimize": True}}


def load(name, device):
    """A float32 or bfloat16 model, a probe, and a function from a length and a batch to prompts."""
    if name in RANDOM:
        config = transformers.LlamaConfig(**RANDOM[name], max_position_embeddings=8192)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.generation_config.temperature = 0.2  # random logits are flat; trained ones are not
        weight = torch.randn(config.hidden_size) / config.hidden_size
        probe = steerx.Probe(weight, 0.0, Site("block_output", config.num_hidden_layers - 1))
        return model, probe, lambda length, batch=1: torch.randint(3, config.vocab_size, (batch, length))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    examples = json.loads(resources.files("steerx.demo").joinpath("examples.json").read_bytes())
    probe = steerx.Probe.fit(
        model, tokenizer, *(examples[mood] for mood in ("gloomy", "cheerful")), max_examples=20
    )
    return model, probe, partial(common.story_prompts, tokenizer)


class Case:
    """One model and one batch of prompts."""

    def __init__(self, model, probe, input_ids):
        self.model, self.probe, self.input_ids = model, probe, input_ids.to(model.device)
        # On a GPU the prefill is short, and a cache passed in would rule out the CUDA graph.
        self.cache = common.read_prompt(model, self.input_ids) if model.device.type == "cpu" else dict

    def call(self, tokens, processors=(), **options):
        options = {"do_sample": True, "max_new_tokens": tokens, "min_new_tokens": tokens, **options}
        inputs = {"attention_mask": torch.ones_like(self.input_ids), "pad_token_id": 0, **self.cache()}
        return partial(
            self.model.generate, self.input_ids, logits_processor=list(processors), **inputs, **options
        )

    def baseline(self, tokens, candidates=20, **options):
        toolkit = ToolkitSASA(self.model, self.probe, *self.cache().values(), top_k=candidates)
        return self.call(tokens, [toolkit], **options)

    def check(self):
        """Every route gives the baseline's distribution, as closely as the dtype allows."""
        options = {"do_sample": False, "return_dict_in_generate": True, "output_scores": True}
        exact = self.model.dtype == torch.float32
        tokens = 2 if exact else 1  # rounding may pick another token
        expected = torch.cat(self.baseline(tokens, **options)().scores).softmax(dim=-1)
        sasa = steerx.SASA(self.model, self.probe, normalize="softmax")
        for name, route in ROUTES.items():
            actual = torch.cat(self.call(tokens, [sasa], **options, **route)().scores).softmax(dim=-1)
            distance = (actual - expected).abs().sum(dim=-1).max() / 2
            assert distance < (1e-3 if exact else 0.25), f"{name} is {distance} from the baseline"

    def time(self, tokens, repeats, baseline_tokens):
        sasa = steerx.SASA(self.model, self.probe)
        routes = {
            name: (partial(self.call, tokens, [sasa], **route), tokens) for name, route in ROUTES.items()
        }
        routes["plain"] = (partial(self.call, tokens), tokens)
        routes["floor"] = (partial(self.call, tokens, **ROUTES["optimize"]), tokens)
        for name in ("optimize", "floor"):  # prepared once and reused
            routes[name][0]()()
            if self.model.device.type == "cuda":  # a model keeps one graph, and the routes take turns
                routes[name] = partial(warmed, routes[name][0]), tokens
        if baseline_tokens:
            routes["baseline"] = (partial(self.baseline, baseline_tokens), baseline_tokens)
        return common.side_by_side(routes, repeats, self.model.device)


def warmed(prepare):
    prepare()()
    return prepare()


def report(label, times):
    steered = (times[name] for name in ("drop-in", "optimize"))
    ratios = [f"{times['baseline'] / ms:.1f}x / {ms / times['plain']:.2f}x" for ms in steered]
    columns = (
        f"{times[name]:.1f}" for name in ("plain", "baseline", "drop-in", "decode", "optimize", "floor")
    )
    common.print_row(*label, *columns, *ratios, f"{times['optimize'] / times['floor']:.2f}x")


def peak_megabytes(name, route):
    """Peak resident memory while generating from 2,048 tokens. Run it in a process of its own."""
    common.silence_transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    input_ids = common.story_prompts(transformers.AutoTokenizer.from_pretrained(MODELS[name]), 2048)
    probe = steerx.Probe(torch.randn(model.config.hidden_size) / 1e3, 0.0, Site("final_norm"))
    options = {} if route == "plain" else {"logits_processor": [steerx.SASA(model, probe)], **ROUTES[route]}
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    model.generate(input_ids, max_new_tokens=16, min_new_tokens=16, **options)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def memory(name):
    common.print_header(f"{name}, float32, 2,048 tokens", "peak MB", "against plain")
    peaks = {}
    for route in ("plain", "drop-in", "decode"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[route] = pool.submit(peak_megabytes, name, route).result()
        common.print_row(route, f"{peaks[route]:.0f}", f"{peaks[route] / peaks['plain']:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--random", choices=RANDOM, help="a randomly initialised model instead")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--prompts", nargs="+", type=int, default=[32, 512, 2048])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-memory", action="store_true")
    args = parser.parse_args()
    common.start(args.device)
    tokens, baseline_tokens = (32, 2) if args.device.type == "cpu" else (64, 32)

    columns = ("plain", "baseline", "drop-in", "decode", "optimize", "floor")
    ratios = ("drop-in: speed-up / time against plain", "optimize: the same", "optimize against floor")
    common.print_header("model", "dtype", "prompt", *columns, *ratios)
    batched = []
    for name in [args.random] if args.random else args.models:
        model, probe, prompts = load(name, args.device)
        for dtype in ["bfloat16"] if args.random else args.dtypes:
            model.to(getattr(torch, dtype))
            for length in args.prompts:
                if length + tokens > model.config.max_position_embeddings:
                    continue
                case = Case(model, probe, prompts(length))
                case.check()
                times = case.time(tokens, args.repeats, baseline_tokens)
                report((name, dtype, length), times)
                if length == 32:
                    call = partial(
                        Case(model, probe, prompts(32, 8)).call, tokens // 2, [steerx.SASA(model, probe)]
                    )
                    routes = {
                        route: (partial(call, **ROUTES[route]), 8 * (tokens // 2))
                        for route in ("drop-in", "optimize")
                    }
                    batched.append(
                        (
                            name,
                            dtype,
                            times["baseline"],
                            common.side_by_side(routes, args.repeats, args.device),
                        )
                    )

    common.print_header(
        "batch 8, tokens a second", "dtype", "baseline, prompt by prompt", "drop-in", "optimize"
    )
    for name, dtype, baseline, times in batched:
        speeds = (f"{1e3 / ms:.1f} ({baseline / ms:.1f}x)" for ms in times.values())
        common.print_row(name, dtype, f"{1e3 / baseline:.1f}", *speeds)
    if not (args.no_memory or args.random) and args.device.type == "cpu":
        memory("SmolLM2-135M")


if __name__ == "__main__":
    main()
