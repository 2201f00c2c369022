"""The interface that every kind of control has."""

from __future__ import annotations

import copy
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from steerx._support import storage
from steerx._support.arguments import checked_number
from steerx.controls.call import Call
from steerx.controls.kinds import class_of, defined_kinds, description_of
from steerx.controls.state import State, Target

Self = TypeVar("Self", bound="Control")


class Control(ABC):
    """Anything that steers. A subclass has a ``strength`` and defines `attach`.

    To be saved and loaded, it also names its ``kind`` and defines `state` and `restore`. `steerx.load` knows
    the kinds whose classes have been imported, and those in the entry point group ``steerx.controls``.
    """

    kind: ClassVar[str]
    format_version: ClassVar[int] = 1
    strength: float

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls):
            defined_kinds[cls.kind] = cls

    @abstractmethod
    def attach(self, call: Call, strength: Tensor) -> None:
        """Say what to do during ``call``, by `Call.edit` and `Call.process`.

        Args:
            strength: to be used in place of the control's own. It is float32: a scalar, or one for each
                prompt. A prompt whose strength is 0 must be left as it is.
        """

    def with_strength(self: Self, strength: float) -> Self:
        """A copy at that strength. It shares this control's tensors and models."""
        other = copy.copy(self)
        object.__setattr__(other, "strength", checked_number("strength", strength))
        return other

    def when(self, probe: Any, threshold: float = 0.5) -> Control:
        """This control, acting only on the prompts to which ``probe`` gives at least that probability.

        The plain model reads each prompt's last user message once more for that, up to the probe's block.
        Other prompts in the batch are answered as by the plain model. For a topic, fit the probe with
        ``recipe="topic"``.
        """
        gate: Control = class_of("gate")(self, probe, threshold)
        return gate

    def only(self, part: Literal["reasoning", "answer"], tokenizer: Any) -> Control:
        """This control, acting only while the model writes that part of its reply, and not on the prompt."""
        control: Control = class_of("only")(self, part, tokenizer)
        return control

    def state(self, folder: Path) -> State:
        """What to save, the strength included. The file will lie in ``folder``."""
        raise TypeError(f"{type(self).__name__} cannot be saved: it defines no state()")

    @classmethod
    def restore(cls, state: State, target: Target) -> Control:
        """The control that gave ``state``, ready for ``target.model``."""
        raise TypeError(f"{cls.__name__} cannot be loaded: it defines no restore()")

    @classmethod
    def summary(cls, state: State) -> dict[str, Any]:
        """Entries of `steerx.controls.describe`. It raises for a state that is damaged."""
        return {"settings": state.settings}

    def save(self, path: storage.StrPath) -> None:
        """Write one file for `steerx.load`, atomically: at ``path``, or in it if it is a folder."""
        file = Path(storage.control_file(path, create=True))
        if file.suffix.lower() == ".gguf":
            raise ValueError(
                f"GGUF holds only steering vectors, so save this {type(self).__name__} as .safetensors"
            )
        state = self.state(file.resolve().parent)
        settings = {**state.settings, storage.DESCRIPTION: description_of(self.kind, state)}
        storage.save(file, self.kind, self.format_version, state.tensors, settings)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        description: str | None = None,
        base_model: str | None = None,
        private: bool = True,
        token: str | None = None,
    ) -> str:
        """Upload the control with a short card, for ``steerx.load(repo_id, ...)``, and give the URL.

        Neither holds a path of this machine or a text that the control was fitted on. A README that steerx
        did not write is kept.

        Args:
            repo_id: "owner/name". It is created if need be.
            description: plain text for the card.
            base_model: the hub id to record, for a model that was loaded from a folder.
            private: whether a new repository is. One that exists stays as it is.
            token: by default the one from ``hf auth login`` or ``HF_TOKEN``.
        """
        push = resolve_name("steerx.controls.sharing:push")  # by name, because it builds on loading
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            url: str = push(
                folder, repo_id, description=description, base_model=base_model, private=private, token=token
            )
        return url

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        raise TypeError(
            f"a {type(self).__name__} is not a logits processor; "
            "pass it as steerx.generate(model, ..., control=...)"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(strength={self.strength:g})"


Controls = Control | Sequence[Control] | None


def attached(
    controls: Controls, model: Any, input_ids: Tensor | None = None, attention_mask: Tensor | None = None
) -> Call:
    """A call on these prompts that the controls have joined, in order. One at strength 0 does nothing."""
    call = Call(model, input_ids, attention_mask)
    for control in listed(controls):
        strength = torch.as_tensor(control.strength, dtype=torch.float32, device="cpu").detach()
        if strength.any():
            control.attach(call, strength)
    return call


def listed(controls: Controls) -> list[Control]:
    found: list[Any] = (
        [] if controls is None else [*controls] if isinstance(controls, list | tuple) else [controls]
    )
    for control in found:
        check_control(control)
    return found


def check_control(control: object) -> None:
    if not isinstance(control, Control):
        raise TypeError(
            "control must be a steerx.Control, such as a SteeringVector or steerx.SASA(model, probe), "
            f"got {type(control).__name__}"
        )


def single_strength(control: Control) -> float:
    """The strength of a control that is to serve any number of prompts."""
    check_control(control)
    if isinstance(control.strength, Tensor) and control.strength.numel() > 1:
        raise ValueError("control has a beta for each prompt; give it one with control.with_strength(beta)")
    return float(control.strength)
