"""Mixed requests against `steerx serve`, with every text checked and the server's memory tracked.

    pip install -e ".[test,bench]"
    python -m benchmarks.serving.soak [--requests 2000]

The model is tiny and random. The right text is what `steerx.generate` writes for the request alone. Some
clients leave early, and some send what must be refused. The exit status is 1 if anything was wrong.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import httpx
import psutil

import steerx
from benchmarks import common
from benchmarks.serving import servers
from tests.helpers.heads import random_head
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.oracle import random_probe
from tests.helpers.scorers import encoder
from tests.helpers.serving import alone, vector

CLIENTS, CASES, SAMPLES = 24, 250, 8
BAD = [
    {"model": "../elsewhere"},
    {"model": "v0:9"},
    {"model": "v0+v0"},
    {"max_tokens": 10**9},
    {"temperature": "hot"},
    {"temperature": float("nan")},
    {"logit_bias": {"99999": 1}},
    {"messages": []},
    {"messages": [{"role": "user", "content": "x" * 600}]},
    {"messages": [{"role": "user", "content": "\ud800"}]},
    {"user": "x" * 2**20},
]


def save_controls(folder):
    """The model, its tokenizer and a control of each kind, as the server will load them."""
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    for name, parts in {"tiny": (model, tokenizer), "classifier": encoder()}.items():
        for part in parts:
            part.save_pretrained(folder / name)
    controls = {
        **{f"v{seed}": vector(seed) for seed in range(3)},
        **{f"h{seed}": steerx.ValueHead(model, random_head(seed), 2.0) for seed in range(2)},
        **{f"s{seed}": steerx.SASA(model, random_probe(seed), 20.0) for seed in range(2)},
        "fudge": steerx.FUDGE(model, tokenizer, str(folder / "classifier"), top_k=4),
    }
    for name, control in controls.items():
        control.save(folder / f"{name}.safetensors")
    return model, tokenizer, controls


def make_case(rng, model, tokenizer, controls):
    """A request, and the text and number of tokens that are right for it."""
    factors = {
        name: rng.choice([-1, 0.5, 1, 2]) for name in rng.sample([*controls], rng.choice([0, 1, 1, 2]))
    }
    messages = [{"role": "user", "content": "".join(rng.choices("abcdefgh ", k=rng.randint(1, 80)))}]
    tokens, temperature, seed = rng.randint(1, 24), rng.choice([0, 0.7, 1]), rng.getrandbits(32)
    cut = rng.choice([{}, {"top_p": 0.8}, {"top_k": 5}]) if temperature else {}
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    chosen = [
        controls[name].with_strength(factor * controls[name].strength) for name, factor in factors.items()
    ]
    name = "+".join(f"{name}:{factor}" for name, factor in factors.items()) or "tiny"
    request = {"model": name, "messages": messages, "max_tokens": tokens, "temperature": temperature}
    return {**request, "seed": seed, **cut}, alone(
        model, tokenizer, ids, chosen, tokens, temperature, seed, **cut
    )


async def send(http, rng, request, right):
    """What kind of request was made of it, and whether the server did as it should."""
    route, draw = "/v1/chat/completions", rng.random()
    if draw < 0.15:
        content = json.dumps({**request, **rng.choice(BAD)})[: rng.choice([None, None, None, 20])]
        reply = await http.post(route, content=content, headers={"content-type": "application/json"})
        return "bad", reply.is_client_error and "message" in reply.json()["error"]
    if draw < 0.25:
        text, _, _ = await servers.streamed(http, {**request, "max_tokens": 400}, rng.randint(0, 3))
        return "left a stream", right[0].startswith(text) or text.startswith(right[0].rstrip("\ufffd"))
    if draw < 0.3:
        try:
            reply = await http.post(
                route, json={**request, "max_tokens": 400}, timeout=rng.uniform(0.001, 0.05)
            )
        except httpx.TimeoutException:
            return "left while waiting", True
        return "left while waiting", reply.is_success
    if draw < 0.65:
        return "streamed", (await servers.streamed(http, request))[:2] == right
    reply = (await http.post(route, json=request)).raise_for_status().json()
    return "whole", (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == right


async def soak(process, url, cases, requests):
    rng, outcomes = random.Random(1), Counter()

    async def work(http, turns):
        for _ in turns:
            outcomes[await send(http, rng, *rng.choice(cases))] += 1

    common.print_header("requests", "resident memory, MB", "still running or waiting")
    async with servers.client(url) as http:
        for sample in range(SAMPLES + 1):
            turns = iter(range(requests * sample // SAMPLES - outcomes.total()))
            await asyncio.gather(*(work(http, turns) for _ in range(CLIENTS)))
            await asyncio.sleep(0.2)  # for the last departures to be noticed
            health, memory = (await http.get("/health")).json(), psutil.Process(process.pid).memory_info().rss
            common.print_row(outcomes.total(), f"{memory / 1e6:.1f}", health["running"] + health["waiting"])
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()
    common.silence_transformers()
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(0)
        model, tokenizer, controls = save_controls(folder)
        arguments = [f"--control={folder / name}.safetensors" for name in controls]
        command = servers.steerx_serve(
            "--model", folder / "tiny", "--device=cpu", "--batch-size=16", *arguments
        )
        with servers.started(command) as (process, url):
            cases = [make_case(rng, model, tokenizer, controls) for _ in range(min(CASES, options.requests))]
            servers.wait_for(process, url)
            outcomes = asyncio.run(soak(process, url, cases, options.requests))  # any 5xx raises, or is wrong
    common.print_header("kind", "requests", "wrong")
    for kind in sorted({kind for kind, _ in outcomes}):
        common.print_row(kind, outcomes[kind, True] + outcomes[kind, False], outcomes[kind, False])
    sys.exit(any(not right for _, right in outcomes) or process.returncode)


if __name__ == "__main__":
    main()
