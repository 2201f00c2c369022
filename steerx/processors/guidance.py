"""Value guidance as a logits processor: choose candidates, value them, shift their scores."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import LogitsProcessor

from steerx import ops
from steerx._support.arguments import check_count
from steerx.candidates.dropin import session_alone, session_for
from steerx.candidates.faults import Faults
from steerx.candidates.session import Session
from steerx.candidates.step import Step, Value
from steerx.controls import Call, Control, State, for_rows
from steerx.hf.identity import ModelIdentity
from steerx.ops import DEFAULT, Candidates, Default
from steerx.processors import files
from steerx.processors.margins import MarginValue
from steerx.scorers.values import ScorerValue

Self = TypeVar("Self", bound="ValueGuidance")

_MAX_UNTRIMMED = 64  # on an accelerator, this many slots cost less than waiting to learn which are in use


@dataclass(frozen=True, eq=False)
class TraceStep:
    """One step of a processor, on the CPU. Slots past a row's count hold id -1."""

    prefix_length: int
    candidate_ids: Tensor  # [B, K]
    counts: Tensor  # [B]
    scores: Tensor  # [B, K], before the shift
    values: Tensor  # [B, K], as the value function gave them
    normalized: Tensor  # [B, K], what beta multiplies
    before: Tensor  # [B, K], probabilities over the whole vocabulary before the shift
    after: Tensor  # [B, K], and after it


class ValueGuidance(Control, LogitsProcessor):
    """Adds ``beta * normalize(value(step))`` to the scores of each row's candidates.

    It keeps nothing from one generation to the next, so it can be reused, also by several threads.

    It runs after transformers' penalties, and before temperature, top-k and top-p. A negative ``beta`` steers
    away. Outside ``generate``, ``processor(input_ids, scores)`` works alone: calls that each add one token
    share a cache, and each hashes the model's weights to notice a change.

    - A token at -inf is never a candidate and stays banned. A row with no other token is returned unchanged.
    - Ties go to the lowest id. A score of +inf is the first candidate, and stays +inf.
    - NaN in the scores or in a candidate's value raises ValueError. An infinite value counts as ±1e30.
    - A value with an attribute ``bounds = (low, high)`` lets `steerx.generate` skip the candidates that
      cannot win. It should then compute only ``step.active``.

    Args:
        value: a function from a `Step` to a ``[B, K]`` tensor.
        beta: a number, or a tensor with one for each prompt.
        top_k, top_p, max_candidates: which tokens are candidates; see `steerx.ops.select_candidates`.
        normalize: "none", "minmax", "softmax", "clamp" or "center"; see `steerx.ops.normalize_values`.
        invert: use one minus the normalised value.
        mask_non_candidates: ban every other token.
        trace: a list, to which each step appends a `TraceStep`.
        shortlist: value only this many tokens a step, those that lead once the sampling noise is drawn.
            It is approximate. It acts in `steerx.generate` and `steerx.decode`, on the processors that end
            the list. Wherever every score is needed, every candidate is valued: in ``model.generate``,
            beams, ``output_scores``, traces and log-probabilities.
    """

    kind = "processor"
    spares_zeros = False  # whether a row at beta 0 keeps the tokens that are not candidates
    identity: ModelIdentity | None = None  # the model that a preset was made for, which its file records

    def __init__(
        self,
        value: Value,
        beta: float | Tensor = 1.0,
        top_k: int | Default | None = DEFAULT,
        top_p: float | None = None,
        max_candidates: int | Default | None = DEFAULT,
        normalize: str = "none",
        invert: bool = False,
        mask_non_candidates: bool = True,
        trace: list[TraceStep] | None = None,
        shortlist: int | None = None,
    ) -> None:
        if not callable(value):
            raise TypeError(f"value must be a function of a step, got {type(value).__name__}")
        if trace is not None and not hasattr(trace, "append"):
            raise TypeError(f"trace must be a list or None, got {type(trace).__name__}")
        if isinstance(beta, Tensor) and (beta.ndim > 1 or not beta.numel() or not beta.isfinite().all()):
            raise ValueError("beta must be a finite number, or a tensor with one for each prompt")
        if shortlist is not None:
            check_count("shortlist", shortlist, 2)
        self.value = value
        self.beta = beta
        rule = ops.candidate_rule(top_k, top_p, max_candidates)
        self.top_k, self.top_p, self.max_candidates = rule.top_k, rule.top_p, rule.max_candidates
        self.normalize = normalize
        self.invert = invert
        self.mask_non_candidates = mask_non_candidates
        self.trace = trace
        self.shortlist = None if shortlist is None else int(shortlist)
        # The ops check the other settings; let them do it now and not at the first token.
        scores = torch.zeros(beta.numel() if isinstance(beta, Tensor) else 1, 1, device="cpu")
        self.shift(scores, self.select(scores), scores)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        _check_rows(input_ids, scores)
        return self._steer(session_for(self, input_ids), scores)

    def steer(self, input_ids: Tensor, scores: Tensor, attention_mask: Tensor) -> Tensor:
        """A call by hand on left-padded rows. Inside ``generate`` the mask is found without this.

        Without a mask, steerx recognises a pad token that means nothing else. GPT-2's is also its BOS and
        EOS, so rows that begin with different numbers of it raise ValueError.
        """
        _check_rows(input_ids, scores)
        if not isinstance(attention_mask, Tensor) or attention_mask.shape != input_ids.shape:
            raise ValueError(f"attention_mask must be a tensor of input_ids' shape, {list(input_ids.shape)}")
        return self._steer(session_alone(self, input_ids, attention_mask.long()), scores)

    @property
    def strength(self) -> Any:
        """Another name for ``beta``."""
        return self.beta

    @strength.setter
    def strength(self, beta: float) -> None:
        self.beta = beta

    def attach(self, call: Call, strength: Tensor) -> None:
        twin = copy.copy(self)
        twin.beta = strength if strength.ndim else float(strength)
        twin.spares_zeros = self.mask_non_candidates and not strength.all()
        call.process(twin)

    def with_trace(self: Self, trace: list[TraceStep] | None) -> Self:
        """A copy that records in ``trace``, and leaves this processor's own list as it is."""
        other = copy.copy(self)
        other.trace = trace
        return other

    def __repr__(self) -> str:
        beta = self.beta.tolist() if isinstance(self.beta, Tensor) else f"{self.beta:g}"
        rule = {"beta": beta, "top_k": self.top_k, "top_p": self.top_p, "normalize": repr(self.normalize)}
        rule["shortlist"] = self.shortlist
        facts = [f"{name}={value}" for name, value in rule.items() if value is not None]
        return f"{type(self).__name__}({', '.join(facts + ['invert=True'] * self.invert)})"

    @torch.no_grad()
    def _steer(self, session: Session, scores: Tensor) -> Tensor:
        if not session.in_graph:
            check_scores(session.live(scores), session.faults)
        candidates = self.select(scores, session)
        if candidates.ids.numel() == 0:
            return scores.clone()
        self._share_forward(session, scores)
        values = self.evaluate(step_of(session, candidates, candidates.ids >= 0))
        session.faults.settle()
        shifted = self.shift(scores, candidates, values)
        if self.trace is not None:
            normalized = ops.normalize_values(candidates, values, self.normalize, self.invert)
            shares = (_probabilities(each, candidates.ids) for each in (scores, shifted))
            record = (candidates.ids, candidates.counts, candidates.scores, values, normalized, *shares)
            self.trace.append(
                TraceStep(session.input_ids.shape[1], *(t.to("cpu", copy=True) for t in record))
            )
        return shifted

    def state(self, folder: Path) -> State:
        """Every setting but the trace. A scorer's model is kept by name, and a function not at all."""
        return files.state_of(self)

    @property
    def is_pointwise(self) -> bool:
        """Whether two candidates' shifts differ by the same, whichever other tokens are banned."""
        return self.normalize in ("none", "center", "clamp") and self.top_p is None

    @property
    def reads_text(self) -> bool:
        """Whether each candidate costs a scorer's reading of a whole text."""
        return isinstance(self.value, ScorerValue) and self.value.head is None

    def width(self, scores: Tensor) -> int:
        """The most candidates that a row of ``scores`` can have."""
        return min(limit for limit in (self.top_k, self.max_candidates, scores.shape[1]) if limit is not None)

    def select(self, scores: Tensor, session: Session | None = None) -> Candidates:
        """The candidates of the session's unfinished rows. Slots that no row uses are cut where that pays."""
        candidates = ops.select_candidates(scores, self.top_k, self.top_p, self.max_candidates)
        if session is None or session.in_graph or not len(scores):
            return candidates
        self.check_betas(session)
        ids, top_scores, counts = candidates
        if session.rows is not None:
            counts = session.spread(session.live(counts))
            ids = ids.where(counts[:, None] > 0, -1)
        width = ids.shape[1]
        if scores.is_cpu or width > _MAX_UNTRIMMED or self.top_p is not None or self.trace is not None:
            width = int(session.faults.fetch(counts)[0].max())
        return Candidates(ids[:, :width], top_scores[:, :width], counts)

    def check_betas(self, session: Session) -> None:
        betas = self.beta.numel() if isinstance(self.beta, Tensor) else 1
        if session.prompts is not None and betas not in (1, session.prompts):
            raise ValueError(f"beta has {betas} entries, for {session.prompts} prompts")

    def evaluate(self, step: Step) -> Tensor:
        """Checked float32 values ``[B, K]``; only the ``active`` ones mean anything."""
        ids, session, values = step.candidate_ids, step.session, self.value(step)
        if not isinstance(values, Tensor):
            raise TypeError(f"value must return a tensor, got {type(values).__name__}")
        if values.shape != ids.shape:
            raise ValueError(f"value must return shape {list(ids.shape)}, got {list(values.shape)}")
        values = values.to(ids.device, torch.float32)
        if not session.in_graph:
            session.faults.refuse(values.isnan() & step.active, "value returned NaN for a candidate")
        return values

    def betas(self, scores: Tensor) -> float | Tensor:
        """Beta for each row of ``scores``. Beams and return sequences share their prompt's."""
        if not isinstance(self.beta, Tensor):
            return self.beta
        return for_rows(self.beta.detach().float(), scores)

    def shift(self, scores: Tensor, candidates: Candidates, values: Tensor) -> Tensor:
        settings = (self.betas(scores), self.normalize, self.invert, self.mask_non_candidates)
        shifted = ops.shift_logits(scores, candidates, values, *settings)
        if self.spares_zeros:
            return shifted.where(for_rows(torch.as_tensor(self.beta), scores)[:, None] != 0, scores)
        return shifted

    def _share_forward(self, session: Session, scores: Tensor) -> None:
        """Run one forward for all the probes that the session has on this one's model."""
        value = self.value
        if not isinstance(value, MarginValue) or len(session.processors) < 2:
            return
        peers = [
            (peer, peer.value)
            for peer in session.processors
            if isinstance(peer, ValueGuidance)
            and isinstance(peer.value, MarginValue)
            and peer.value.stack.model is value.stack.model
        ]
        if len(peers) < 2 or peers[0][0] is not self or any(margin.chunk_size for _, margin in peers):
            return
        # A shift that can lower K candidates lets at most K more tokens into the next one's reach.
        reach = lowered = 0
        for peer, _ in peers:
            reach = max(reach, lowered + peer.width(scores))
            if peer.mask_non_candidates:
                break
            lowered += peer.width(scores) if peer._can_lower() else 0
        ids = _without_gaps(ops.select_candidates(scores, top_k=reach).ids)
        session.try_together(value.stack, ids, {margin.probe.site for _, margin in peers})

    def _can_lower(self) -> bool:
        return self.normalize in ("none", "center") or isinstance(self.beta, Tensor) or self.beta < 0


def is_plain_guidance(processor: object) -> bool:
    """Whether it is a `ValueGuidance` whose call a subclass has not changed."""
    return isinstance(processor, ValueGuidance) and type(processor).__call__ is ValueGuidance.__call__


def step_of(session: Session, candidates: Candidates, active: Tensor) -> Step:
    return Step(session.input_ids, session.attention_mask, _without_gaps(candidates.ids), active, session)


def check_scores(scores: Tensor, faults: Faults) -> None:
    if scores.numel():
        message = "scores contain NaN: the model or an earlier logits processor has failed"
        faults.refuse(scores.amax().isnan(), message)


def _probabilities(scores: Tensor, ids: Tensor) -> Tensor:
    return scores.float().softmax(dim=1).gather(1, ids.clamp(min=0)).where(ids >= 0, 0.0)


def _without_gaps(ids: Tensor) -> Tensor:
    """Unused slots repeat the row's best candidate, so that every id can be fed to a model."""
    return ids.where(ids >= 0, ids[:, :1].clamp(min=0))


def _check_rows(input_ids: Tensor, scores: Tensor) -> None:
    for name, tensor in (("input_ids", input_ids), ("scores", scores)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.ndim != 2:
            raise ValueError(f"{name} must have two dimensions, got shape {list(tensor.shape)}")
    if input_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input_ids must hold integers, got {input_ids.dtype}")
    if len(input_ids) != len(scores):
        raise ValueError(f"input_ids has {len(input_ids)} rows and scores has {len(scores)}")
