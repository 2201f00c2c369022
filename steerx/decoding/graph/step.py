"""The whole decoding step as one CUDA graph, replayed in bursts with no sync between tokens.

The sampling noise is drawn first, so the likeliest winner outside the candidates is known, and is tried as
one more sibling. Any other token has no keys and values yet. Its step stays *pending*: the next replay tries
it as that sibling and commits it instead of sampling. So shapes never change, and the distribution is exactly
that of the eager loop.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from steerx.candidates.current import current_states, give_states
from steerx.candidates.prefix import Prefix
from steerx.candidates.session import Session
from steerx.decoding.generation import Generation
from steerx.decoding.graph.buffers import StaticState, StaticSteering, can_be_static, steering_key
from steerx.decoding.graph.capture import DeviceOnly, can_capture, capture, rehearse
from steerx.decoding.graph.replayable import Replayable, processors_key, reads_a_probe, token_flags
from steerx.decoding.sampling import apply, race
from steerx.heads.processor import ValueHead
from steerx.hf.staleness import stamp
from steerx.hf.states import FINAL_NORM
from steerx.hf.structure import text_stack
from steerx.hooks.edits import applied
from steerx.hooks.steering import Steering

_BURST = 16  # replays between two looks at the device
_BUCKET = 256  # lengths are rounded up to this, so that similar calls share a graph
_MAX_NEW_TOKENS = 8192  # each step costs as much as the last one, which is no gain far beyond this
_CHECKED_STEPS = 2  # the second reads what the first has put in the cache
_TOLERANCE = 0.02  # of a row's norm; the two run the same kernels


class _Refusal(NamedTuple):
    """A capture that failed. It holds no memory, and is not tried again."""

    key: list[Any]


# The last one of each model.
_graphs: weakref.WeakKeyDictionary[Any, _Graph | _Refusal] = weakref.WeakKeyDictionary()


def decode_in_graph(generation: Generation, logits: Tensor) -> Tensor | None:
    """The sequences of a prefilled generation, or None if it needs the eager loop."""
    key = _key(generation, logits) if can_capture(logits.device) else None
    if key is None:
        return None
    steerings = applied(text_stack(generation.model))
    key += steering_key(steerings)
    graph = _graphs.pop(generation.model, None)  # taken out, so that another thread makes its own
    if graph is None or graph.key != key:
        del graph
        graph = _made(key, generation, logits, steerings)
    try:
        if isinstance(graph, _Refusal):
            return None
        graph.steering.load(steerings)
        return graph.run(generation, logits)
    finally:
        _graphs[generation.model] = graph


def _made(
    key: list[Any], generation: Generation, logits: Tensor, steerings: list[Steering]
) -> _Graph | _Refusal:
    try:
        with torch.inference_mode(False), torch.no_grad():  # its tensors outlive this call's mode
            return _Graph(key, generation, logits, steerings)
    except RuntimeError as error:  # the model syncs, memory ran out, or the replay is wrong
        warnings.warn(f"optimize=True: no CUDA graph for this model ({error})", stacklevel=2)
        return _Refusal(key)


def _capacity(generation: Generation) -> int:
    return (int(generation.criteria.max_length) // _BUCKET + 1) * _BUCKET


def _key(generation: Generation, logits: Tensor) -> list[Any] | None:
    """All that a captured step depends on, or None if the step needs Python."""
    criteria, prefix = generation.criteria, generation.session.prefix
    if (
        prefix is None
        or generation.shows_every_row
        or any(
            type(criterion) not in (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
            for criterion in criteria
        )
        or not 0 < (criteria.max_length or 0) - generation.prompt.shape[1] <= _MAX_NEW_TOKENS
        or not can_be_static(generation, criteria.max_length + 2)  # the warm-up takes two steps
    ):
        return None
    keys = processors_key(generation.processors, generation.model, logits)
    if keys is None:
        return None
    ends = [ids.tolist() for ids in generation.ends]
    pad = None if generation.pad is None else int(generation.pad)
    shape = (len(generation.prompt), _capacity(generation))
    return [shape, generation.config.do_sample, ends, pad, keys, stamp(prefix.stack.model, "settings")]


class _Graph:
    """A captured step and the tensors that it works on. It holds no reference to the model."""

    def __init__(
        self, key: list[Any], generation: Generation, logits: Tensor, steerings: list[Steering]
    ) -> None:
        prefix, prompt = generation.session.prefix, generation.prompt
        assert prefix is not None
        self.key = key
        self.state = StaticState(prefix, _capacity(generation))
        self.steering = StaticSteering(steerings)
        self.logits = torch.empty_like(logits)
        self.final_states: Tensor | None = None  # those that gave the logits, if a head reads them
        if any(isinstance(processor, ValueHead) for processor in generation.processors):
            self.final_states = torch.empty_like(current_states(generation.session, prefix.stack))
        self.noise = torch.ones_like(logits)  # drawn outside the graph, which so holds no generator
        self.input_ids = prompt.new_zeros(len(prompt), _capacity(generation))
        self.tokens = prompt.new_zeros(len(prompt))
        self.best = logits.new_zeros(len(prompt))  # each row's highest steered score
        self.length = prompt.new_zeros(1)
        self.finished = torch.zeros_like(self.tokens, dtype=torch.bool)
        self.pending, self.failed = (self.finished.new_zeros(()) for _ in range(2))
        self.pad = generation.pad
        self.is_end = token_flags(generation.ends, logits)
        self.replayable = Replayable(len(generation.processors), self.logits, self.length)

        processors = [self.replayable.rewrite(*entry) for entry in enumerate(generation.processors)]
        session = Session(prompt.shape[1], processors, generation.model)
        session.in_graph, session.prefix = True, Prefix(prefix.stack, self.state.cache)
        self._load(generation, logits)
        step = partial(self._step, session, generation.config.do_sample)
        with self.steering.capturing(steerings):
            self.replay = capture(step, logits.device)
            expected = self._outcome(partial(rehearse, step, DeviceOnly(logits.device)), generation, logits)
        if not all(map(_agree, self._outcome(self.replay, generation, logits), expected)):
            raise RuntimeError("its first replays differ from the same steps run eagerly")
        if applied(prefix.stack) != steerings:  # another thread left its block, perhaps during the capture
            self.key = []

    def _outcome(self, step: Callable[[], None], generation: Generation, logits: Tensor) -> list[Tensor]:
        self._load(generation, logits)
        outcome = []
        for _ in range(_CHECKED_STEPS):
            step()
            outcome += [tensor.clone() for tensor in (self.tokens, self.length, self.best, self.logits)]
        return outcome

    def _load(self, generation: Generation, logits: Tensor) -> None:
        prompt = generation.prompt
        self.state.load(generation)
        self.logits.copy_(logits)
        if self.final_states is not None:
            self.final_states.copy_(current_states(generation.session, text_stack(generation.model)))
        self.input_ids[:, : prompt.shape[1]] = prompt
        self.replayable.load(generation.processors)
        self.length.fill_(prompt.shape[1])
        for flags in (self.finished, self.pending, self.failed):
            flags.zero_()

    def _step(self, session: Session, do_sample: bool) -> None:
        prefix = session.prefix
        assert prefix is not None
        self.state.expect(prefix)
        session.begin_step(self.input_ids, None)
        give_states(session, self.final_states)
        with session.driving():
            if any(map(reads_a_probe, session.processors)):
                session.next_tokens = self.tokens.where(self.pending, self._outsiders(session, do_sample))
            scores = apply(session.processors, self.input_ids, self.logits.clone())
        tokens = self._winners(scores, do_sample)
        if self.pad is not None:
            tokens = torch.where(self.finished, self.pad, tokens)
        self.tokens.copy_(torch.where(self.pending, self.tokens, tokens))
        self.best.copy_(scores.amax(dim=-1))
        self.failed |= (~self.best.isfinite() & ~self.finished).any()

        branches = prefix.tried or prefix.branch(self.tokens[:, None])
        found, chosen = (tensor[:, 0] for tensor in branches.find(self.tokens[:, None]))
        moves = (found | self.finished).all() & ~self.finished.all()
        logits = prefix.head(branches, chosen).logits[:, -1]
        self.state.keep(branches, chosen, moves)
        self.logits.copy_(torch.where(moves, logits, self.logits))
        if self.final_states is not None:
            states = branches.states(FINAL_NORM).flatten(0, 1)[chosen]
            self.final_states.copy_(torch.where(moves, states, self.final_states))
        self.input_ids.index_copy_(1, self.length, self.tokens[:, None])
        self.length += moves
        self.finished |= moves & self.is_end[self.tokens]
        self.pending.copy_(~moves)

    def _winners(self, scores: Tensor, do_sample: bool) -> Tensor:
        return race(scores.softmax(dim=-1), self.noise) if do_sample else scores.argmax(dim=-1)

    def _outsiders(self, session: Session, do_sample: bool) -> Tensor:
        """``[B]``: the leader among the tokens that no probe shifts. A wrong guess costs only a replay."""
        scores, candidates = self.logits.clone(), None
        for processor in session.processors:
            if not reads_a_probe(processor):
                scores = processor(self.input_ids, scores)
            elif candidates is None:
                candidates = processor.select(scores).ids
        assert candidates is not None
        return self._winners(scores.scatter(1, candidates.clamp(min=0), -torch.inf), do_sample)

    def run(self, generation: Generation, logits: Tensor) -> Tensor:
        self._load(generation, logits)
        length, max_length = generation.prompt.shape[1], generation.criteria.max_length
        while length < max_length and not self.finished.all():
            for _ in range(min(_BURST, max_length - length)):  # a replay adds at most one token
                if generation.config.do_sample:
                    self.noise.exponential_(generator=generation.session.generator)
                self.replay()
            if self.failed:
                raise ValueError("cannot choose a token: a row's scores contain NaN or +inf, or are all -inf")
            done, length = length, int(self.length)
            if generation.streamer is not None:
                for tokens in self.input_ids[:, done:length].cpu().unbind(dim=1):
                    generation.streamer.put(tokens)
        return self.input_ids[:, :length].clone()


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    actual, expected = (each.nan_to_num(0.0, 0.0, 0.0) for each in (actual, expected))
    return bool(((actual - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())
