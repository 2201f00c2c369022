"""The figures of the GPU check, as the table of docs/results/gpu.md. The models are random.

python -m benchmarks.gpu --out figures.md
python -m benchmarks.gpu --out figures.md --device cpu --tiny

Each part checks its results before it times them. A failure leaves its rows empty, and the exit status 1.
"""

import argparse
import statistics
import sys
import traceback
import warnings
from functools import cached_property, partial
from pathlib import Path
from queue import SimpleQueue

import torch
import transformers

import steerx
from benchmarks import batches, common, generation, test_ops
from steerx.serving.engine import Engine
from steerx.serving.jobs import Job
from steerx.serving.sampling import Sampling
from tests.helpers.models import tiny_tokenizer

# name: (what is measured, the target on an H100)
ROWS = {
    "top-k": ("top-k of one row of 128k", "at most 15 us"),
    "top-k gain": ("the same, against `torch.topk`", "4x as fast"),
    "fused": ("`head_shift` at batch 256, against one copy of the scores", "at most 1.5x the time"),
    "plain": ("plain `generate`, batch 1", ""),
    "drop-in": ("SASA in `model.generate`, against plain", ""),
    "graph": ("SASA with `optimize=True`, against plain", "2x as fast"),
    "toolkit": ("the same, against the toolkit's algorithm", "6x as fast"),
    "exact 64": ("SASA at batch 64, against no steering", ""),
    "graph 64": ("the same with `optimize=True`", ""),
    "shortlist 64": ("the same with `shortlist=4`", ""),
    "head 64": ("a value head at batch 64, against no steering", ""),
    "head 256": ("a value head at batch 256, against no steering", "at most 1.03x the time"),
    "head memory": ("its peak memory", "at most 1.05x"),
    "experts": ("SASA on a mixture of experts at batch 16, against no steering", ""),
    "experts memory": ("its peak memory", ""),
    "training": ("training a vector from an instruction, 20 steps", ""),
    "server": ("the embedded server, 16 requests with a different vector or head each", ""),
    "server cost": ("the same, against no steering", ""),
}
BYTES = 264  # a vocabulary for the tokenizer that has one token a byte


class Bench:
    def __init__(self, device, tiny):
        self.device, self.name = device, "llama-tiny" if tiny else "llama-3b"
        self.tiny, self.tokens, self.repeats = tiny, *((2, 1) if tiny else (32, 3))

    @cached_property
    def llama(self):
        return generation.load(self.name, self.device)

    def random_model(self, kind, **sizes):
        config = transformers.AutoConfig.for_model(kind, **{**generation.RANDOM[self.name], **sizes})
        with self.device:
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    @cached_property
    def byte_llama(self):
        return self.random_model("llama", vocab_size=BYTES, bos_token_id=None, eos_token_id=None)

    def against_plain(self, model, batch, routes):
        """Each route's time and peak memory, as multiples of those without steering."""
        call = partial(steerx.generate, model, **batches.arguments_for(model, batch, self.tokens))
        runs = {name: partial(call, **options) for name, options in {"plain": {}, **routes}.items()}
        peaks = {name: batches.peak_megabytes(run, self.device) for name, run in runs.items()}  # warms up too
        timed = {name: (lambda run=run: run, self.tokens) for name, run in runs.items()}
        times = common.side_by_side(timed, self.repeats, self.device)
        return [{name: each[name] / each["plain"] for name in routes} for each in (times, peaks)]

    def microseconds(self, op, **shape):
        """Of steerx's op and its rivals, as replays of a CUDA graph."""
        shape, found = test_ops.Shape(**shape, **({"vocab": 1000} if self.tiny else {})), []
        for side in op(shape, *test_ops.inputs(shape, self.device)):
            run, calls = test_ops.repeated(side, "graph" if self.device.type == "cuda" else "cpu")
            found.append(statistics.median(common.seconds(run, self.device) for _ in range(11)) / calls * 1e6)
        return found


def ops(bench):
    ours, theirs = bench.microseconds(test_ops.select_candidates)
    yield from {"top-k": f"{ours:.1f} us", "top-k gain": f"{theirs / ours:.1f}x as fast"}.items()
    width = generation.RANDOM[bench.name]["hidden_size"]
    ours, _, copy = bench.microseconds(test_ops.head_shift, batch=256, hidden=width)
    yield "fused", f"{ours / copy:.2f}x the time"


def one_prompt(bench):
    model, probe, prompts = bench.llama
    case = generation.Case(model, probe, prompts(32))
    case.check()
    times = case.time(2 * bench.tokens, bench.repeats, bench.tokens // 2)
    yield "plain", f"{times['plain']:.1f} ms a token"
    yield "drop-in", f"{times['drop-in'] / times['plain']:.2f}x the time"
    yield "graph", f"{times['plain'] / times['optimize']:.2f}x as fast"
    yield "toolkit", f"{times['baseline'] / times['optimize']:.1f}x as fast"


def many_prompts(bench):
    model = bench.llama[0]
    controls = batches.controls_for(model)
    batches.check(model, controls["head"])
    times, peaks = bench.against_plain(model, 256, {"head": {"control": controls["head"]}})
    yield from {"head 256": f"{times['head']:.2f}x the time", "head memory": f"{peaks['head']:.2f}x"}.items()
    routes = {name: {"control": controls[name]} for name in ("exact", "shortlist", "head")}
    times, _ = bench.against_plain(model, 64, {**routes, "graph": {**routes["exact"], "optimize": True}})
    yield from ((f"{name} 64", f"{ratio:.2f}x the time") for name, ratio in times.items())


def experts(bench):
    """Four layers of Qwen3-30B-A3B's size."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 32, "num_experts": 128}
    sizes = {"num_experts": 8, "moe_intermediate_size": 16} if bench.tiny else sizes
    model = bench.random_model("qwen3_moe", **sizes)
    sasa = batches.controls_for(model)["exact"]
    generation.Case(model, sasa.value.probe, torch.arange(300, 308)[None]).check()
    times, peaks = bench.against_plain(model, 16, {"sasa": {"control": sasa}})
    yield from {
        "experts": f"{times['sasa']:.2f}x the time",
        "experts memory": f"{peaks['sasa']:.2f}x",
    }.items()


def training(bench):
    vectors, options = [], {"steps": 2 if bench.tiny else 20, "max_new_tokens": bench.tokens // 2}
    train = partial(steerx.SteeringVector.from_instruction, bench.byte_llama, tiny_tokenizer(), "Shout.")
    seconds = common.seconds(lambda: vectors.append(train(**options)), bench.device)
    directions = torch.stack([*vectors[0].directions.values()])
    assert directions.isfinite().all() and directions.any(), "nothing was learnt"
    yield "training", f"{seconds:.1f} s"


def server(bench):
    model, greedy = bench.byte_llama, Sampling(temperature=0)
    vectors = [steerx.SteeringVector({0: torch.randn(model.config.hidden_size)}) for _ in range(8)]
    heads = [batches.controls_for(model)["head"] for _ in range(8)]

    def answer(stacks):
        updates, left = SimpleQueue(), len(stacks)
        engine.submit([Job([5, 6, 7], bench.tokens, updates.put, stack, greedy) for stack in stacks])
        while left:
            update = updates.get(timeout=30)
            if update.error:
                raise update.error
            assert not update.is_last or update.tokens == bench.tokens
            left -= update.is_last

    with Engine(model, tiny_tokenizer()) as engine:
        stacks = {"plain": [[]] * 16, "steered": [[control] for control in (*vectors, *heads)]}
        answer(stacks["steered"])
        timed = {name: (partial(partial, answer, each), 16 * bench.tokens) for name, each in stacks.items()}
        times = common.side_by_side(timed, bench.repeats, bench.device)
    yield "server", f"{1e3 / times['steered']:.0f} tokens a second"
    yield "server cost", f"{times['steered'] / times['plain']:.2f}x the time"


def table(figures, heading="measured"):
    rows = [(what, figures.get(name, "not measured"), target) for name, (what, target) in ROWS.items()]
    rows = [("", heading, "target on an H100"), ("---",) * 3, *rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that each part runs")
    args = parser.parse_args()
    common.start(args.device)
    # A figure for a fallback would pass for the real thing's.
    warnings.filterwarnings("error", ".*(no CUDA graph|run in plain PyTorch|cannot use a cache)")
    warnings.simplefilter("ignore", steerx.IgnoredInstructionWarning)
    where = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "CPU"
    heading = f"{where}, torch {torch.__version__}" + ", tiny sizes" * args.tiny
    bench, figures, status = Bench(args.device, args.tiny), {}, 0
    # Peak memory is measured while one model is loaded.
    for part in (ops, experts, many_prompts, one_prompt, server, training):
        torch.manual_seed(0)
        try:
            for name, figure in part(bench):
                figures[name] = figure
        except Exception:
            traceback.print_exc()
            status = 1
        args.out.write_text(table(figures, heading))  # now, in case time runs out
    print(table(figures, heading))
    sys.exit(status)


if __name__ == "__main__":
    main()
