"""How much of its teacher a head kept."""

from __future__ import annotations

from dataclasses import dataclass

from steerx._support import storage


@dataclass(frozen=True)
class Report:
    """Measured at the saved strength, along texts that the head was not trained on. KLs are nats a token."""

    teacher: str
    states: int  # how many the head was trained on
    held_out_states: int
    kept: float  # the share of the teacher's gain in its own value that the head makes, at the same KL
    teacher_kl: float  # KL(teacher || plain)
    remaining_kl: float  # KL(teacher || head)

    def __post_init__(self) -> None:
        storage.check_fields(self)

    def __str__(self) -> str:
        return (
            f"The head keeps {self.kept:.0%} of the gain of {self.teacher} at the same KL, on "
            f"{self.held_out_states:,} held-out states. The teacher is {self.teacher_kl:.3f} nats a token "
            f"from the plain model, and {self.remaining_kl:.3f} from the head."
        )
