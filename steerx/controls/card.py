"""The README of a control on the hub."""

from __future__ import annotations

import json
import re
import string
from typing import Any

from huggingface_hub import ModelCardData

from steerx.hf.hub import is_repo_id

MARK = "<!-- steerx writes this card anew at each push. Delete this line to keep your edits. -->"

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")


def card(repo_id: str, found: dict[str, Any], description: str | None) -> str:
    """``found`` is what `steerx.controls.describe` gives."""
    recorded = found["model"] or {}
    model = recorded.get("name") if is_repo_id(recorded.get("name")) else None
    metadata = ModelCardData(library_name="steerx", tags=["steerx", "steering"], base_model=model)
    target = _text(model or f"a model of the type {recorded.get('type') or 'that it was made for'}")
    # JSON keeps each text on one line that begins with a quote, so none can close the fence.
    settings = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in found["settings"].items())
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        MARK,
        f"# {_text(repo_id)}",
        *map(_text, re.split(r"\n\s*\n", description or "")),
        f"A steerx control of the kind {_text(found['kind'])}, for {target}.",
        f"```sh\nsteerx chat --control {repo_id}{'' if model else ' --model MODEL'}\n```",
        f'```python\ncontrol = steerx.load("{repo_id}", model, tokenizer)\n'
        "steerx.generate(model, **inputs, control=control)\n```",
        f"## Settings\n\n```json\n{{\n{settings}\n}}\n```",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _text(words: str) -> str:
    """A paragraph that Markdown shows as it is."""
    return _PUNCTUATION.sub(r"\\\g<0>", " ".join(words.split()))
