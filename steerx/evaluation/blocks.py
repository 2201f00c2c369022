"""Any control that edits states, made to act at one block."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from steerx.controls import Call, Control


@dataclass(eq=False, repr=False)
class AtBlock(Control):
    """Of a control that edits several blocks, this block's edits act. One that edits one is moved here."""

    control: Control
    block: int
    strength: float = 1.0

    def attach(self, call: Call, strength: Tensor) -> None:
        whole = replace(call, steerings=[])
        self.control.attach(whole, strength)
        edited = sorted({edit.block for steering in whole.steerings for edit in steering.edits})
        if not edited:
            raise ValueError("blocks needs a control that edits a block's output, as a vector does")
        if len(edited) > 1 and self.block not in edited:
            raise ValueError(
                f"blocks: the control acts at blocks {edited}, and not at {self.block}. "
                "Fit a vector with layers='all' to try any block"
            )
        source = self.block if len(edited) > 1 else edited[0]
        for steering in whole.steerings:
            if edits := [replace(edit, block=self.block) for edit in steering.edits if edit.block == source]:
                call.steerings.append(replace(steering, edits=tuple(edits)))
