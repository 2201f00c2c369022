"""What the generation benchmarks share: texts, timing and tables."""

import copy
import statistics
import time

import torch
import transformers

from steerx.candidates.prefix import prefill
from steerx.hf.caches import cache_argument
from steerx.hf.structure import text_stack

# Model-written, like the prompts in the other benchmarks.
STORY = (
    "The ferry left at dawn, and most of the passengers were still asleep on the benches. A woman at the "
    "rail counted the lighthouses, as her father had taught her. By noon the island was a grey line, then a "
    "row of roofs, then a harbour where somebody was mending nets. Nobody had told them that the inn was "
    "closed, so they carried their bags up the hill and knocked at the first door with a light behind it. "
)


def story_prompts(tokenizer, length, batch=1):
    """``[batch, length]`` ids; each row starts at another place."""
    ids = torch.tensor(tokenizer.encode(STORY * (length // 50 + 3), verbose=False))
    return torch.stack([ids[7 * row : 7 * row + length] for row in range(batch)])


@torch.no_grad()
def read_prompt(model, input_ids):
    """A function that gives a fresh cache of all but the last token, as a forward's keyword argument.

    Every route starts from one, so that the time a token is not drowned by the prefill.
    """
    stack, text = text_stack(model), input_ids[:, :-1]
    cache = prefill(stack, text, torch.ones_like(text)).cache.cache
    return lambda: {cache_argument(stack): copy.deepcopy(cache)}


def seconds(run, device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def side_by_side(routes, repeats, device):
    """Median ms a token of ``{name: (prepare, tokens)}``, taking turns. ``prepare()`` gives what is timed."""
    times = {name: [] for name in routes}
    for repeat in range(repeats):
        for name, (prepare, tokens) in routes.items():
            torch.manual_seed(repeat)
            times[name].append(1e3 * seconds(prepare(), device) / tokens)
    return {name: statistics.median(values) for name, values in times.items()}


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


def silence_transformers():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def start(device):
    silence_transformers()
    where = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}")
