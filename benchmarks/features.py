"""Time each feature, on a small and a large input, beside what a user would pick instead.

    pip install sae-lens scikit-learn && pip install --no-deps steering-vectors
    python -m benchmarks.features [start fitting reading saes sweeps generating commands]

Each pair is checked to agree, then timed in turns. An alternative that is not installed is left out.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import steerx
from benchmarks import by_hand, common, generation
from benchmarks.baselines import ToolkitSASA
from benchmarks.experiments.common import GPT2, SST2
from benchmarks.experiments.data import openings

CPU, BLOCK = torch.device("cpu"), 6
close = partial(torch.testing.assert_close, atol=2e-3, rtol=1e-3)


def compare(feature, size, ours, name=None, theirs=None, check=None, scale=1):
    """One row. The checked run is the timing if it is long. ``theirs`` does one ``scale``-th of the job."""
    results = {}
    routes = {"ours": ours} | ({"theirs": theirs} if theirs else {})
    routes = {
        key: (lambda k=key, r=run: lambda: results.update({k: r()}), 1e3) for key, run in routes.items()
    }
    times = common.side_by_side(routes, 1, CPU)
    if check:
        check(results["ours"], results["theirs"])
    if sum(times.values()) < 6:
        times = common.side_by_side(routes, 3, CPU)
    other = (
        [name, f"{scale * times['theirs']:.3g}", f"{scale * times['theirs'] / times['ours']:.1f}x"]
        if theirs
        else []
    )
    common.print_row(feature, size, f"{times['ours']:.3g}", *(other or ["", "", ""]))


@cache
def gpt2():
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(GPT2), tokenizer


def examples(count):
    """Two classes of texts of 4 to 30 words, which draw on different halves of the story."""
    rng, words = random.Random(count), common.STORY.split()
    halves = words[: len(words) // 2], words[len(words) // 2 :]
    return [[" ".join(rng.choices(half, k=rng.randint(4, 30))) for _ in range(count // 2)] for half in halves]


@cache
def controls():
    model, tokenizer = gpt2()
    vector = steerx.SteeringVector.fit(model, tokenizer, *examples(40), BLOCK).with_strength(30)
    return {"vector": vector, "SASA": steerx.SASA(model, steerx.Probe.fit(model, tokenizer, *examples(40)))}


def python(*arguments):
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def start():
    compare("`steerx --help`", "", python("-m", "steerx", "--help"))
    stock = "from transformers import GPT2LMHeadModel"
    compare(
        "import",
        "SASA and a model",
        python("-c", f"{stock}; from steerx import SASA"),
        "the model alone",
        python("-c", stock),
    )


def fitting():
    model, tokenizer = gpt2()
    for count in (16, 400):
        texts, size = examples(count), f"{count} texts"
        probe = partial(steerx.Probe.fit, model, tokenizer, *texts)
        theirs = partial(by_hand.discriminant, model, tokenizer, *texts)
        compare("`Probe.fit`", size, probe, "by hand", theirs, lambda a, b: same_direction(a.weight, b))
        vector = partial(steerx.SteeringVector.fit, model, tokenizer, *texts, BLOCK, positions="last")
        if find_spec("steering_vectors"):
            theirs = partial(by_hand.steering_vectors, model, tokenizer, *texts, BLOCK)
            check = lambda ours, theirs: same_direction(ours.directions[BLOCK], theirs)  # noqa: E731
            compare("`SteeringVector.fit`", size, vector, "steering-vectors", theirs, check)


def same_direction(first, second):
    assert torch.cosine_similarity(first.double(), second.double(), dim=0) > 0.999


def reading():
    model, tokenizer = gpt2()
    for batch, prompt, length in ((1, 8, 8), (8, 200, 40)):
        ids = common.story_prompts(tokenizer, prompt + length, batch).split([prompt, length], dim=1)
        size, theirs = f"{batch} x ({prompt} + {length}) tokens", partial(by_hand.logprobs, model, *ids)
        compare("`logprobs`", size, partial(steerx.logprobs, model, *ids), "by hand", theirs, close)
    ids, probe = common.story_prompts(tokenizer, 112).split([100, 12], dim=1), controls()["SASA"].value.probe
    ours = partial(steerx.logprobs, model, *ids, [steerx.SASA(model, probe, normalize="softmax")])
    theirs = lambda: by_hand.logprobs(model, *ids, ToolkitSASA(model, probe))  # noqa: E731
    compare("`logprobs`, SASA", "1 x (100 + 12) tokens", ours, "the toolkit's algorithm", theirs, close)
    for count in (1, 2000):
        rows = torch.randn(count, 768)
        ours = lambda rows=rows: steerx.logit_lens(model, tokenizer, rows).logits  # noqa: E731
        theirs = partial(by_hand.lens, model, tokenizer, rows)
        compare("`logit_lens`", f"{count} x 768", ours, "by hand", theirs, close)


def saes():
    if not find_spec("sae_lens"):
        return
    from sae_lens import SAE

    for width, size in ((768, 4096), (2304, 32768)):
        config = {"d_in": width, "d_sae": size, "architecture": "topk", "k": 32}
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            SAE.from_dict(config | {"metadata": {"hook_name": "blocks.1.hook_resid_post"}}).save_model(folder)
            x = torch.randn(4, width)
            ours = lambda folder=folder, x=x: steerx.SAE.load(folder).encode(x).to_dense()  # noqa: E731
            theirs = lambda folder=folder, x=x: SAE.load_from_disk(folder).encode(x)  # noqa: E731
            compare("`SAE.load`, one encode", f"{width} x {size}", ours, "sae-lens", theirs, close)


def sweeps():
    model, tokenizer = gpt2()
    for name, control in controls().items():
        compare(
            f"`calibrate`, {name}",
            "its defaults",
            partial(steerx.calibrate, model, tokenizer, control, openings("tune", 32)),
        )
    judge, vector = pipeline("text-classification", SST2), controls()["vector"]

    def same(found, expected):
        close([[row.score, row.perplexity, row.kl] for row in found], expected)

    for count in (4, 32):
        prompts, options = openings("report", count), {"max_new_tokens": 20, "do_sample": False}
        ours = partial(steerx.sweep, model, tokenizer, vector, prompts, [0, 15, 30], judge, **options)
        theirs = partial(by_hand.sweep, model, tokenizer, vector, prompts, [0, 15, 30], judge, **options)
        compare("`sweep`, vector", f"3 strengths x {count} prompts", ours, "by hand", theirs, same)


def generating():
    """A token of all rows, without the prefill. The toolkit's algorithm is timed on two tokens of one row."""
    model, probe, prompts = generation.load("SmolLM2-135M", CPU)
    cases = {
        "top-p 0.9": (1, 50, 20, 16, {"top_k": 0, "top_p": 0.9}),
        "K = 200": (1, 50, 200, 6, {}),
        "batch 32": (32, 20, 20, 3, {}),
        "4,000-token prompt": (1, 4000, 20, 16, {}),
    }
    for size, (batch, length, candidates, tokens, options) in cases.items():
        case = generation.Case(model, probe, prompts(length, batch))
        one = case if batch == 1 else generation.Case(model, probe, prompts(length))
        one.check()
        sasa = steerx.SASA(model, probe, top_k=candidates)
        baseline = partial(one.baseline, 2, candidates, **options)
        routes = {
            "ours": (
                partial(case.call, tokens, [sasa], **generation.ROUTES["optimize"], **options),
                1e3 * tokens,
            ),
            "plain": (partial(case.call, tokens, **options), 1e3 * tokens),
            "toolkit": (baseline, 2e3 / batch),
        }
        routes["ours"][0]()()
        times = common.side_by_side(routes, 1, CPU)
        for name, other in (("the toolkit's algorithm", "toolkit"), ("not steering", "plain")):
            cells = (
                f"{times['ours']:.3g}",
                name,
                f"{times[other]:.3g}",
                f"{times[other] / times['ours']:.2g}x",
            )
            common.print_row("a step of SASA", size, *cells)


def commands():
    with tempfile.TemporaryDirectory() as name:
        folder, run = Path(name), partial(python, "-m", "steerx")
        with open(folder / "data.csv", "w", newline="") as file:
            rows = [(text, label) for label, texts in zip("ab", examples(200), strict=True) for text in texts]
            csv.writer(file).writerows([("text", "label"), *rows])
        (folder / "prompts.txt").write_text("\n".join(openings("report", 8)))
        fit = "fit", "--model", GPT2, "--data", folder / "data.csv", "--positive", "a", "--force"
        for method in ("diffmean", "probe"):
            compare(
                f"`steerx fit`, {method}",
                "200 texts",
                run(*fit, "--method", method, "--out", folder / method),
            )
        compare("`steerx inspect`", "", run("inspect", folder / "probe"))
        using = "--model", GPT2, "--control", folder / "probe"
        plain = f"from transformers import pipeline; pipeline('text-generation', {GPT2!r})"
        plain += "('The day', max_new_tokens=64)"
        ours = run("generate", *using, "--max-new-tokens", 64, "The day")
        compare("`steerx generate`", "64 tokens", ours, "not steering", python("-c", plain))
        report = (
            "--prompts",
            folder / "prompts.txt",
            "--scorer",
            SST2,
            "--out",
            folder / "report.html",
            "--force",
        )
        compare("`steerx sweep`", "5 strengths x 8 prompts", run("sweep", *using, *report))


def main():
    parts = {part.__name__: part for part in (start, fitting, reading, saes, sweeps, generating, commands)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    chosen = parser.parse_args().parts
    common.start(CPU)
    common.print_header("feature", "input", "seconds", "alternative", "its seconds", "speed-up")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
