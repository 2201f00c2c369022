"""Tokens a second of `steerx serve`, steered and not, beside `transformers serve`.

    pip install -e ".[test,bench]"
    python -m benchmarks.serving.throughput [--model M] [--device cuda] [--rounds 3]

Each client streams two greedy chats, one after the other, of 96 tokens together. Their lengths differ, so
rows join and leave throughout. A steered client has a vector at every block, a value head and strengths of
its own. Both are random, since the time does not depend on what they mean.

Leave the machine idle. A server's threads wait for each other after every operation, so on two cores one
other busy process makes a round several times slower.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch

import steerx
from benchmarks import common
from benchmarks.serving import servers
from steerx.heads.head import Head
from steerx.hf.models import load_model
from steerx.hf.structure import text_stack

CLIENTS, TOKENS, RANK, CHECKED = 16, 96, 32, 4
# Model-written.
TOPICS = (
    "tides glaciers coffee chess bees volcanoes jazz bridges comets paper deserts trains salt maps owls glass"
)
QUESTIONS = [f"Write a long essay about the history of {topic}." for topic in TOPICS.split()]


def random_controls(model, seed):
    stack, generator = text_stack(model), torch.Generator().manual_seed(seed)
    width, shapes = stack.width, [(stack.vocabulary,), (stack.width,), (RANK, stack.width), (RANK,)]

    def random(scale, *shape):
        return scale * torch.randn(shape, generator=generator)

    vector = steerx.SteeringVector({block: random(0.1, width) for block in range(len(stack.blocks))})
    head = Head(*(random(0.02, *shape) for shape in shapes), random(0.02, RANK, width))
    return vector, steerx.ValueHead(model, head)


def prepare(options, folder):
    """Each client's model name, the options that serve them, and how `steerx.complete` begins its answer."""
    model, tokenizer = load_model(options.model, torch.device(options.device), options.dtype)
    names, arguments, openings = [], [], []
    for index, question in enumerate(QUESTIONS):
        controls, factors = random_controls(model, index), (0.5 + index / 16, 1.5 - index / 16)
        for kind, control in zip("vh", controls, strict=True):
            control.save(folder / f"{kind}{index}.safetensors")
            arguments += ["--control", folder / f"{kind}{index}.safetensors"]
        names.append(f"v{index}:{factors[0]}+h{index}:{factors[1]}")
        scaled = [control.with_strength(factor) for control, factor in zip(controls, factors, strict=True)]
        (written,) = steerx.complete(
            model, tokenizer, [question], scaled, max_new_tokens=CHECKED, do_sample=False
        )
        openings.append(written.text)
    return names, arguments, openings


async def measure(url, names):
    """Tokens a second, the median seconds until a reply's first piece, and each client's first text."""

    async def converse(http, index, name):
        messages, first = [{"role": "user", "content": QUESTIONS[index]}], 18 + 4 * index
        request = {"model": name, "messages": messages, "temperature": 0}
        return [await servers.streamed(http, {**request, "max_tokens": n}) for n in (first, TOKENS - first)]

    async with servers.client(url) as http:
        start = time.perf_counter()
        clients = await asyncio.gather(*(converse(http, *each) for each in enumerate(names)))
        seconds = time.perf_counter() - start
    replies = [reply for client in clients for reply in client]
    tokens, wait = sum(reply[1] for reply in replies), statistics.median(reply[2] for reply in replies)
    return tokens / seconds, wait, [client[0][0] for client in clients]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--parts", nargs="+", default=["steered", "transformers"], choices=["steered", "transformers"]
    )
    options = parser.parse_args()
    common.start(torch.device(options.device))
    placement, plain = ["--device", options.device, "--dtype", options.dtype], [options.model] * CLIENTS

    with ExitStack() as stack:
        commands, routes, steered, arguments, openings = {}, [], [], [], []
        if "steered" in options.parts:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            steered, arguments, openings = prepare(options, folder)
            routes += [("steerx serve", steered[:1]), ("steerx serve", steered)]
        commands["steerx serve"] = servers.steerx_serve(
            "--model", options.model, "--name", options.model, *placement, *arguments
        )
        routes += [("steerx serve", plain)]
        if "transformers" in options.parts:
            theirs = servers.transformers_serve(options.model, *placement, "--log-level", "error")
            # Left to itself, its paged cache would take most of the machine's memory.
            paged = ["--continuous-batching", "--cb-block-size", "32", "--cb-num-blocks", "128"]
            batching = "transformers serve --continuous-batching"
            commands |= {
                "transformers serve": theirs,
                batching: [*theirs, *paged, "--cb-max-batch-tokens", "1024"],
            }
            # Without that option it answers one request at a time, so more clients change nothing.
            routes += [(batching, plain), ("steerx serve", plain[:1]), ("transformers serve", plain[:1])]
        running = {name: stack.enter_context(servers.started(command)) for name, command in commands.items()}
        for server in running.values():
            servers.wait_for(*server)
        for _, url in running.values():
            asyncio.run(warm_up(url, options.model))
        rounds = []
        for count in range(options.rounds):
            way = -1 if count % 2 else 1  # there and back, so that a drift of the machine favours no route
            rounds.append(
                [asyncio.run(measure(running[server][1], names)) for server, names in routes[::way]][::way]
            )

    unsteered = rounds[0][routes.index(("steerx serve", plain))][2]
    common.print_header(
        "server", "clients", "steered", "tokens a second", "range", "first piece, s", "texts right"
    )
    for (server, names), results in zip(routes, zip(*rounds, strict=True), strict=True):
        speeds, waits, texts = zip(*results, strict=True)
        is_steered = names[0] != options.model
        expected = openings if is_steered else unsteered
        right = min(sum(map(str.startswith, each, expected)) for each in texts)
        figures = f"{statistics.median(speeds):.1f}", f"{min(speeds):.1f} to {max(speeds):.1f}"
        wait = f"{statistics.median(waits):.2f}"
        common.print_row(
            server, len(names), "yes" if is_steered else "no", *figures, wait, f"{right} of {len(names)}"
        )
    if steered:
        changed = sum(one != other for one, other in zip(rounds[0][1][2], unsteered, strict=True))
        print(f"\nSteering changed {changed} of {CLIENTS} texts.")


async def warm_up(url, model):
    async with servers.client(url) as http:
        request = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
        await servers.streamed(http, request)


if __name__ == "__main__":
    main()
