"""The published methods, each a preset of `ValueGuidance`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from steerx.candidates.session import driven
from steerx.hf.generators import generator_device, identify_generator, is_encoder_decoder
from steerx.ops import DEFAULT, Default
from steerx.probe import Probe
from steerx.processors.guidance import ValueGuidance
from steerx.processors.margins import MarginValue, RowMargins
from steerx.scorers import ClassifierValue, RewardValue, Scorer
from steerx.scorers.scorer import POSITIVE


class SASA(ValueGuidance):
    """Self-disciplined autoregressive sampling (Ko et al., arXiv 2410.03818).

    Shifts each candidate by ``beta`` times its normalised margin: the probe's reading of the state that
    ``model`` would have after that token. Other tokens keep their scores.

    An EOS candidate is read like any token. A text that fills a model's learned positions raises ValueError,
    since SASA needs one more. Several probes on one model share one forward.

    Args:
        beta: by default 6 for centred margins, where 10 makes GPT-2 repeat itself, and otherwise 10.
        normalize: by default the probe's own rule. The paper's is "softmax".
        chunk_size, allow_transfer: see `MarginValue`.
        settings: any other argument of `ValueGuidance`.
    """

    def __init__(
        self,
        model: Any,
        probe: Probe,
        beta: float | Tensor | Default = DEFAULT,
        top_k: int | Default | None = DEFAULT,
        *,
        normalize: str | None = None,
        mask_non_candidates: bool = False,
        chunk_size: int | None = None,
        allow_transfer: bool = False,
        **settings: Any,
    ) -> None:
        value = MarginValue(model, probe, chunk_size=chunk_size, allow_transfer=allow_transfer)
        normalize = probe.normalize if normalize is None else normalize
        if beta is DEFAULT:
            beta = 6.0 if normalize == "center" else 10.0
        super().__init__(
            value, beta, top_k, normalize=normalize, mask_non_candidates=mask_non_candidates, **settings
        )

    @property
    def join_key(self) -> Hashable | None:
        """Equal for processors that `join` can run as one. Their probes and betas may differ."""
        value = self.value
        if (
            type(self) is not SASA
            or type(value) is not MarginValue
            or self.trace is not None
            or self.shortlist
        ):
            return None
        rule = (
            self.top_k,
            self.top_p,
            self.max_candidates,
            self.normalize,
            self.invert,
            self.mask_non_candidates,
        )
        return SASA, id(value.stack.model), value.probe.site, value.chunk_size, rule

    @staticmethod
    def join(rows: Sequence[Any]) -> Callable[[Tensor, Tensor], Tensor]:
        """Like `ValueHead.join`. The function is to be called while the rows' `Session` is driving."""
        twin = copy.copy(next(row for row in rows if row is not None))
        twin.value = RowMargins([(row or twin).value for row in rows])
        twin.beta = torch.tensor([float(row.beta) if row else 0.0 for row in rows])
        twin.spares_zeros = not twin.beta.all()
        return lambda scores, states: twin._steer(driven.get(), scores)


class FUDGE(ValueGuidance):
    """Future discriminators for generation (Yang and Klein, arXiv 2104.05218).

    Adds ``beta * log p(label | text + candidate)`` to the ``top_k`` candidates (50), and bans the rest.

    Args:
        classifier, label: see `Scorer`, which is accepted too. The default label is "POSITIVE".
        invert: steer away from the label, by ``log(1 - p)``.
        settings: ``returns`` of `Scorer`; ``include_prompt``, ``chat`` and ``chunk_size`` of
            `ClassifierValue`; any other argument of `ValueGuidance`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        classifier: Any,
        label: str | int | Default | None = DEFAULT,
        beta: float | Tensor = 4.0,
        top_k: int | Default | None = DEFAULT,
        *,
        invert: bool = False,
        **settings: Any,
    ) -> None:
        scorer, options = _scorer(model, classifier, label, settings)
        value = ClassifierValue(tokenizer, scorer, invert=invert, **options)
        super().__init__(value, beta, _top_k(top_k, 50, settings), **settings)
        self.identity = identify_generator(model)


class ARGS(ValueGuidance):
    """Alignment as reward-guided search (Khanov et al., arXiv 2402.01694).

    Adds ``beta`` times the raw reward of text + candidate to the ``top_k`` candidates (10), and bans the
    rest. The other arguments are as for `FUDGE`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        reward_model: Any,
        label: str | int | None = None,
        beta: float | Tensor = 1.0,
        top_k: int | Default | None = DEFAULT,
        **settings: Any,
    ) -> None:
        scorer, options = _scorer(model, reward_model, label, settings)
        super().__init__(
            RewardValue(tokenizer, scorer, **options), beta, _top_k(top_k, 10, settings), **settings
        )
        self.identity = identify_generator(model)


class RAD(ValueGuidance):
    """Reward-augmented decoding (Deng and Raffel, arXiv 2310.09520).

    Adds ``beta`` times a reward in [0, 1], the label's probability, to the ``top_k`` candidates (20), and
    bans the rest. The other arguments are as for `FUDGE`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        reward_model: Any,
        label: str | int | None = None,
        beta: float | Tensor = 10.0,
        top_k: int | Default | None = DEFAULT,
        *,
        normalize: str = "clamp",
        **settings: Any,
    ) -> None:
        scorer, options = _scorer(model, reward_model, label, settings)
        value = RewardValue(tokenizer, scorer, probability=True, **options)
        super().__init__(value, beta, top_k, normalize=normalize, **settings)
        self.identity = identify_generator(model)


def _scorer(model: Any, source: Any, label: Any, settings: dict[str, Any]) -> tuple[Scorer, dict[str, Any]]:
    """The scorer and its value's options, which are taken out of ``settings``."""
    device, returns = generator_device(model), settings.pop("returns", None)
    options: dict[str, Any] = {
        name: settings.pop(name) for name in ("include_prompt", "chat", "chunk_size") if name in settings
    }
    if not isinstance(source, Scorer):
        source = Scorer(source, POSITIVE if label is DEFAULT else label, returns=returns, device=device)
    elif returns is not None or label not in (None, DEFAULT):
        raise ValueError("label and returns: a Scorer has its own, so leave both out")
    if is_encoder_decoder(model):
        # A processor is shown the decoder's tokens alone.
        if options.get("include_prompt", source.reads_chats and options.get("chat") is not False):
            raise ValueError(
                "the scorer would read the prompt, but an encoder-decoder does not show it to a processor; "
                "set include_prompt=False to score the output alone"
            )
        options["include_prompt"] = False
    return source, options


def _top_k(top_k: int | Default | None, usual: int, settings: dict[str, Any]) -> int | Default | None:
    return usual if top_k is DEFAULT and settings.get("top_p") is None else top_k
