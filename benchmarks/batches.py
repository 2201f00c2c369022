"""Time and peak memory of a value head, a shortlist and exact SASA, against unsteered steerx.generate.

python -m benchmarks.batches --routes head toolkit
python -m benchmarks.batches --models GPT-2 --dtypes float32 --batches 1 4 16 32 64 --chart docs/speed.svg
python -m benchmarks.batches --device cuda --random llama-3b --routes head --batches 256 --tokens 64

The head and the probe are random, which changes no timing. Prompts are one token, so a step is all there is.
"""

import argparse
import ctypes
import re
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

import steerx
from benchmarks import common
from benchmarks.baselines import ToolkitSASA
from benchmarks.generation import RANDOM
from steerx.heads.head import Head

MODELS = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite-350m": "ibm-granite/granite-4.0-350m",
}
LEGENDS = {"exact": "exact SASA, 20 candidates", "shortlist": "shortlist=4", "head": "value head"}
RANK = 64


def load(name, dtype, device):
    if name in RANDOM:
        with device:
            config = transformers.LlamaConfig(**RANDOM[name])
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=dtype).to(device)


def controls_for(model):
    tokens, width = model.get_output_embeddings().weight.shape
    shapes = [(tokens,), (width,), (RANK, width), (RANK,), (RANK, width)]
    probe = steerx.Probe(
        torch.randn(width) / width, 0.0, steerx.Site("block_output", model.config.num_hidden_layers - 1)
    )
    return {
        "plain": None,
        "head": steerx.ValueHead(model, Head(*(torch.randn(shape) / 30 for shape in shapes))),
        "shortlist": steerx.SASA(model, probe, 1.0, normalize="center", shortlist=4),
        "exact": steerx.SASA(model, probe, 1.0, normalize="center"),
    }


def arguments_for(model, batch, tokens):
    ids = 300 + torch.arange(batch, device=model.device)[:, None]
    sampling = {
        "do_sample": True,
        "top_k": 50,
        "max_new_tokens": tokens,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **sampling}


@torch.no_grad()
def check(model, control):
    """The head's first scores are its formula's, written out in PyTorch."""
    inputs, head = arguments_for(model, 2, 1), control.head.to(model.device)
    whole = {
        "do_sample": False,
        "output_scores": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    output = steerx.generate(model, **{**inputs, **whole}, control=control)
    states = model.base_model(inputs["input_ids"])[0][:, -1].float()
    best, ids = (each[:, :20] for each in output.logits[0].sort(descending=True, stable=True))
    queries = head.weight + (states @ head.down.T + head.offset) @ head.up
    values = head.table[ids] + (model.get_output_embeddings().weight[ids].float() * queries[:, None]).sum(2)
    expected = best + values - (best.softmax(1) * values).sum(1, keepdim=True)
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.2 * values.std().item()
    torch.testing.assert_close(output.scores[0].gather(1, ids), expected, atol=tolerance, rtol=0)


def peak_megabytes(run, device):
    """Of the GPU's tensors, or of the whole process. The weights count in both."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() / 2**20
    ctypes.CDLL(None).malloc_trim(0)  # forget what earlier runs have freed
    Path("/proc/self/clear_refs").write_text("5")
    run()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def against(plain, steered, repeats, device):
    """The median ratio of runs made back to back, and plain's seconds."""
    pairs = [(common.seconds(plain, device), common.seconds(steered, device)) for _ in range(repeats)]
    return median(second / first for first, second in pairs), median(first for first, _ in pairs)


def toolkit_milliseconds(model, probe, repeats, tokens=4):
    """A token of the toolkit's algorithm, which answers the prompts of a batch one after another."""

    def prepare():
        return partial(
            model.generate, **arguments_for(model, 1, tokens), logits_processor=[ToolkitSASA(model, probe)]
        )

    return common.side_by_side({"toolkit": (prepare, tokens)}, repeats, model.device)["toolkit"]


def draw(ratios, title, path):
    from matplotlib import pyplot

    pyplot.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "font.sans-serif": ["DejaVu Sans", "Arial"]}
    )
    figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    for (route, legend), color in zip(LEGENDS.items(), ("#888", "#4a9bd0", "#08306b"), strict=True):
        heights = [row[route] for row in ratios.values()]
        axes.plot(list(ratios), heights, "o-", color=color, label=legend)
        end = max(ratios), heights[-1]
        axes.annotate(f"{heights[-1]:.2f}x", end, (7, -3), textcoords="offset points", color=color)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(ratios), map(str, ratios))
    axes.set(xlabel="prompts in a batch", ylabel="time / unsteered time", title=title, ylim=0)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--random", choices=RANDOM, help="a randomly initialised model instead")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--routes", nargs="+", choices=[*LEGENDS, "toolkit"], default=list(LEGENDS))
    parser.add_argument("--tokens", type=int, help="by default 12, or fewer above a batch of 32")
    parser.add_argument("--repeats", type=int, default=12, help="of the head; the others get a quarter")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--chart", help="file to draw the last model's times in")
    args = parser.parse_args()
    common.start(args.device)
    steered = [route for route in LEGENDS if route in args.routes]
    extras = ["head: peak memory"] * ("head" in steered) + ["head against the toolkit"] * (
        "toolkit" in args.routes
    )
    common.print_header("model", "dtype", "batch", "plain, ms a step", *steered, *extras)
    for name in [args.random] if args.random else args.models:
        for dtype in args.dtypes:
            torch.manual_seed(0)
            model, ratios = load(name, getattr(torch, dtype), args.device), {}
            controls = controls_for(model)
            check(model, controls["head"])
            if "toolkit" in args.routes:
                toolkit = toolkit_milliseconds(model, controls["exact"].value.probe, 3)
            for batch in args.batches:
                tokens = args.tokens or max(2, min(12, 384 // batch))
                call = partial(steerx.generate, model, **arguments_for(model, batch, tokens))
                runs = {route: partial(call, control=controls[route]) for route in ("plain", *steered)}
                peaks = {
                    route: peak_megabytes(runs[route], args.device)
                    for route in ("plain", "head")
                    if route in runs
                }
                ratios[batch], times = {}, {}
                for route in steered:
                    repeats = args.repeats if route == "head" else max(1, args.repeats // 4)
                    ratios[batch][route], step = against(runs["plain"], runs[route], repeats, args.device)
                    times["plain"] = 1e3 * step / tokens
                    times[route] = times["plain"] * ratios[batch][route]
                cells = [f"{ratio:.2f}x" for ratio in ratios[batch].values()]
                if "head" in steered:
                    cells.append(f"{peaks['head'] / peaks['plain']:.2f}x")
                if "toolkit" in args.routes:
                    cells.append(f"{toolkit * batch / times['head']:.1f}x")
                common.print_row(name, dtype, batch, f"{times['plain']:.1f}", *cells)
    if args.chart:
        draw(ratios, f"{name}, {dtype} (1 is as fast as not steering)", args.chart)


if __name__ == "__main__":
    main()
