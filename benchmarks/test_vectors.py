"""What a steering vector costs on GPT-2: generating, and its hooks alone. See docs/results/speed.md."""

from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import side_by_side, story_prompts
from steerx import SteeringVector

MODEL, BLOCK, TOKENS = "openai-community/gpt2", 8, 16
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OPTIONS = {
    "all positions": {"strength": 40.0},
    "response": {"strength": 40.0, "positions": "response"},
    "project out": {"mode": "project_out"},
}


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def vector(model):
    direction = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    return SteeringVector({BLOCK: direction / direction.norm()})


def generate(model, ids, **options):
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths, **options)


def test_generation(model, tokenizer, vector):
    """Plain and steered calls take turns. Entering and leaving the block is part of the time."""
    ids = story_prompts(tokenizer, 32).to(DEVICE)

    def run(options):
        with nullcontext() if options is None else vector.apply(model, **options):
            return generate(model, ids)

    shift = 40 * vector.directions[BLOCK].to(DEVICE)
    with model.transformer.h[BLOCK].register_forward_hook(lambda _, __, states: states + shift):
        expected = generate(model, ids)
    assert torch.equal(run(OPTIONS["all positions"]), expected) and not torch.equal(run(None), expected)
    routes = {"plain": None, **OPTIONS, "plain again, as a measure of noise": None}
    times = side_by_side(
        {name: (lambda o=o: lambda: run(o), TOKENS) for name, o in routes.items()}, 7, DEVICE
    )
    for name, ms in times.items():
        print(f"\n{name}: {ms:.2f} ms a token ({ms / times['plain'] - 1:+.1%})", end="")


@pytest.mark.parametrize("name", OPTIONS)
def test_hooks_alone(benchmark, model, tokenizer, vector, name):
    """All that the hooks do for one token, called from inside generate with a real step's arguments."""
    decoder, block = model.transformer, model.transformer.h[BLOCK]
    states, results = torch.randn(1, 1, vector.width, device=DEVICE), []

    def time_one_step(_, args, kwargs):
        def step():
            for hook in before:
                hook(decoder, args, kwargs)
            return edit(block, (), states)

        if not results and args[0].shape[1] == 1:
            results.append(benchmark(step))

    with vector.apply(model, **OPTIONS[name]):
        before, edit = list(decoder._forward_pre_hooks.values()), next(iter(block._forward_hooks.values()))
        with decoder.register_forward_pre_hook(time_one_step, with_kwargs=True):
            generate(model, story_prompts(tokenizer, 8).to(DEVICE))
    direction = vector.directions[BLOCK].to(DEVICE)
    scale = -(states @ direction) if name == "project out" else 40
    torch.testing.assert_close(results[0], states + scale * direction)


def test_entering_and_leaving(benchmark, model, vector):
    def enter():
        with vector.apply(model):
            return len(model.transformer.h[BLOCK]._forward_hooks)

    assert benchmark(enter) == 1 + len(model.transformer.h[BLOCK]._forward_hooks)
