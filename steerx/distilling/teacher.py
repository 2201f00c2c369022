"""The processors that a head is to imitate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from steerx.controls import Control
from steerx.controls.control import single_strength
from steerx.heads.head import Rule
from steerx.processors.guidance import ValueGuidance, is_plain_guidance


@dataclass(frozen=True, eq=False)
class Teacher:
    parts: tuple[Any, ...]  # logits processors, in order

    @classmethod
    def of(cls, processor: Any) -> Teacher:
        parts = tuple(processor) if isinstance(processor, list | tuple) else (processor,)
        if not parts:
            raise ValueError("processor must hold at least one logits processor")
        for part in parts:
            if not callable(part) or type(part).__call__ is Control.__call__:
                raise TypeError(
                    "processor must be a logits processor, such as steerx.SASA(model, probe), or a list of "
                    f"them; got {type(part).__name__}. A vector is already as fast as a head, and a gate "
                    "goes around the head afterwards"
                )
            if isinstance(part, Control) and not single_strength(part):
                raise ValueError(f"{part!r} has strength 0, so there is nothing to learn from it")
        return cls(
            tuple(part.with_trace(None) if isinstance(part, ValueGuidance) else part for part in parts)
        )

    def __str__(self) -> str:
        return " + ".join(getattr(part, "__name__", type(part).__name__) for part in self.parts)

    @property
    def strength(self) -> float:
        """The unit of the head's strength: a lone teacher's beta means the same for both."""
        only = self.parts[0]
        return single_strength(only) if len(self.parts) == 1 and isinstance(only, Control) else 1.0

    @property
    def rule(self) -> Rule:
        """That of the narrowest part that bans other tokens, or else of the widest part."""
        rules = [
            Rule(part.top_k, part.top_p, part.max_candidates, part.mask_non_candidates)
            if isinstance(part, ValueGuidance)
            else Rule(top_k=50)
            for part in self.parts
        ]
        banning = [rule for rule in rules if rule.mask_non_candidates]
        return min(banning, key=_width) if banning else max(rules, key=_width)

    @property
    def is_pointwise(self) -> bool:
        """Whether it can be asked about a few candidates alone."""
        return all(is_plain_guidance(part) and part.is_pointwise for part in self.parts)

    @property
    def reads_text(self) -> bool:
        return any(isinstance(part, ValueGuidance) and part.reads_text for part in self.parts)

    @property
    def width(self) -> float:
        return _width(self.rule)


def _width(rule: Rule) -> float:
    return min(limit or float("inf") for limit in (rule.top_k, rule.max_candidates))
