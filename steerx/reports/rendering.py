"""The templates' environment, in which whatever is written into a page stays text."""

from __future__ import annotations

import math
import re
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from steerx.plots import BLUE, VERMILION
from steerx.text.prompts import Prompt

# Control characters but tab and newline, those that reorder the text around them, and what UTF-8 cannot hold.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FULL_SHADE = 8  # the ratio of probabilities from which the colour gets no deeper


@cache
def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("steerx.reports"),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(shade=_shade, number=_number, repr=repr, prompt=_prompt)
    return templates


def macros() -> Any:
    return environment().get_template("text.html").module


def _visible(value: object) -> object:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], value)


def _prompt(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt)


def _shade(ratio: float) -> str:
    """CSS for a token that became ``ratio`` times as likely. Being translucent, it suits any background."""
    level = math.log(min(max(ratio, 1 / _FULL_SHADE), _FULL_SHADE), _FULL_SHADE)
    colour = f"background:{BLUE if level > 0 else VERMILION}{round(150 * abs(level)):02x}"
    return colour + (";text-decoration:underline dotted;text-underline-offset:.3em" if level < -0.2 else "")


def _number(value: float | None) -> str:
    """About three digits, with an exponent only at the extremes."""
    if value is None:
        return "-"
    if 100 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if value else "0"
