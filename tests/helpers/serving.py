"""Controls of every kind, and what each writes with no server."""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import openai
import torch

import steerx
from steerx.hooks.steering import Edit
from steerx.serving.app import create_app
from steerx.serving.catalogue import Catalogue
from steerx.serving.engine import Engine
from steerx.serving.jobs import Job
from steerx.serving.limits import Limits
from steerx.serving.server import bound, server_for, url_of
from tests.helpers.heads import random_head
from tests.helpers.models import EOS, WIDTH
from tests.helpers.oracle import random_probe
from tests.helpers.scorers import causal, encoder

PATIENCE = 30  # seconds, after which a test has hung


def vector(seed, blocks=(0, 1)):
    generator = torch.Generator().manual_seed(seed)
    return steerx.SteeringVector({block: torch.randn(WIDTH, generator=generator) for block in blocks})


def _rotate(states, strength, matrix):
    return states + strength * (states @ matrix).tanh()


def _shift(states, strength):
    return states + strength * 3 * states.roll(1, -1)


@dataclass
class Outsider(steerx.Control):
    """Another package's control: an edit that cannot be stacked, and a processor that keeps a count."""

    strength: float = 1.0
    positions: str = "all"

    def attach(self, call, strength):
        matrix = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(7))
        call.edit([Edit(0, _rotate, (matrix,))], strength, self.positions)
        favourites = iter(range(int(call.input_ids[0, 0]) % 50, 10_000))

        def favour(input_ids, scores):
            return scores.index_add(1, torch.tensor([next(favourites) % EOS]), 3 * strength.reshape(1, 1))

        call.process(favour)


@dataclass
class Custom(steerx.Control):
    """Attaches a test's own processor or change."""

    processor: object = None
    change: object = None
    positions: object = "all"
    strength: float = 1.0

    def attach(self, call, strength):
        if self.change:
            call.edit([Edit(0, self.change)], strength, self.positions)
        if self.processor:
            call.process(self.processor)


def every_kind(model, tokenizer):
    return {
        "a": vector(0),
        "b": vector(1, [1]).with_strength(3),
        "flat": vector(2).with_options(mode="project_out"),
        "cap": vector(3).with_options(mode="cap", threshold=-3.0, positions="response"),
        "head": steerx.ValueHead(model, random_head(0), 2.0),
        "head2": steerx.ValueHead(model, random_head(1, rank=5, top_k=8), 3.0),
        "sasa": steerx.SASA(model, random_probe(), 30.0),
        "sasa2": steerx.SASA(model, random_probe(1), 20.0, top_k=7),
        "fudge": steerx.FUDGE(model, tokenizer, encoder(), beta=9.0, top_k=4, include_prompt=False),
        "rad": steerx.RAD(model, tokenizer, causal(), "POSITIVE", top_k=4),
        "outsider": Outsider(),
        "late": Outsider(positions="response"),
        "early": Outsider(positions="prompt"),
        "some": Custom(change=_shift, positions=[-1, 4, 9, 12, 15, 20, 21]),
        "short": steerx.SASA(model, random_probe(), 30.0, shortlist=4),
    }


def alone(model, tokenizer, prompt, controls, max_tokens, temperature=0, seed=None, **options):
    """The text, and how many tokens it took, from `steerx.generate`."""
    ids = torch.tensor([prompt])
    sampling = {"do_sample": True, "temperature": temperature, "seed": seed} if temperature else {}
    output = steerx.generate(
        model,
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        control=controls,
        max_new_tokens=max_tokens,
        **sampling,
        **options,
    )[0, len(prompt) :]
    text = tokenizer.decode(
        output[(output != EOS) & (output < len(tokenizer))], clean_up_tokenization_spaces=False
    )
    return text, len(output)


class Asked:
    """A job, and all that it has delivered. ``then`` is called at its first update."""

    def __init__(self, prompt, max_tokens, then=None, **options):
        self.job, self.updates = Job(prompt, max_tokens, self._take, **options), []
        self.ended, self._then = threading.Event(), then

    def _take(self, update):
        self.updates.append(update)
        if self._then and len(self.updates) == 1:
            self._then()
        if update.is_last:
            self.ended.set()

    def last(self):
        assert self.ended.wait(PATIENCE)
        return self.updates[-1]

    def result(self):
        if self.last().error:
            raise self.last().error
        return "".join(update.text for update in self.updates), self.last().tokens


@contextmanager
def serving(model, tokenizer, controls, limits=None, api_key=None):
    """The address of a server on 127.0.0.1, which runs in a thread. Its plain model is called "tiny"."""
    limits = limits or Limits()
    with Engine(model, tokenizer, limits) as engine, bound("127.0.0.1", 0) as listener:
        server = server_for(create_app(engine, Catalogue("tiny", controls, limits), api_key))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started)
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def client_of(url, api_key="unused"):
    http = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, http_client=http)
