"""The HTML report: one file, which needs no network and runs no script."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from typing import Any

from steerx import plots
from steerx._support import storage
from steerx._support.extras import require
from steerx.evaluation import Sweep
from steerx.reports.rendering import environment
from steerx.reports.steered import SteeredText
from steerx.reports.watched import WatchedText
from steerx.vectors import SteeringVector

Subject = Sweep | SteeringVector | SteeredText | WatchedText

_KINDS = {
    Sweep: "Sweep",
    SteeringVector: "Steering vector",
    SteeredText: "Steered text",
    WatchedText: "Probe's reading",
}


def report(
    subject: Subject | Sequence[Subject] | Mapping[str, Subject],
    path: storage.StrPath | None = None,
    *,
    title: str | None = None,
) -> str:
    """A page that shows a sweep, a vector or an explained text. It is also written to ``path``, atomically.

    Args:
        subject: one of those, a list of them, or a dict from headings to them.
    """
    if not isinstance(title, str | None):
        raise TypeError(f"title must be a str, got {type(title).__name__}")
    sections = _sections(subject)
    page = environment().get_template("page.html")
    html = page.render(title=title or "Steering report", sections=sections, charts=_charts, scale=Scale.over)
    if path is not None:
        storage.write_atomically(path, html.encode())
    return html


def _sections(subjects: object) -> list[tuple[str, str, object]]:
    """Each subject with its heading and kind."""
    if isinstance(subjects, Mapping):
        sections = [(str(heading), _kind(each), each) for heading, each in subjects.items()]
    else:
        listed = subjects if isinstance(subjects, list | tuple) else [subjects]
        sections = [(_kind(each), _kind(each), each) for each in listed]
    if not sections:
        raise ValueError("subject is empty, so there is nothing to report")
    return sections


def _kind(subject: object) -> str:
    for kind, name in _KINDS.items():
        if isinstance(subject, kind):
            return name
    raise TypeError(
        "a report shows a Sweep, a SteeringVector or the SteeredText of steerx.explain, "
        f"got {type(subject).__name__}"
    )


@dataclass(frozen=True)
class Scale:
    """Places bars along a table's column."""

    low: float
    high: float

    @classmethod
    def over(cls, *groups: Iterable[float]) -> Scale:
        values = [0.0, *chain(*groups)]
        return cls(min(values), max(values))

    def between(self, *ends: float) -> str:
        """CSS for a box from one value to another."""
        if self.low == self.high:
            return "display:none"
        left, right = sorted((end - self.low) / (self.high - self.low) for end in ends)
        return f"left:{left:.1%};width:{right - left:.1%}"


def _charts(sweep: Sweep) -> list[tuple[str, str]]:
    """The caption and base64 SVG of each chart. Without matplotlib, the table's bars show the scores."""
    if find_spec("matplotlib") is None:
        return []
    charts: dict[str, Callable[[Sweep], Any]] = {
        "Score by strength": plots.effect,
        "Score against perplexity, by strength": plots.tradeoff,
    }
    if sweep.rows[0].score is None:
        charts = {}
    charts["Relevance and refusals by strength"] = plots.damage
    drawn = []
    # The caller's own style may not suit the page. The salt makes equal reports equal files.
    with require("matplotlib.style", "plot").context(["default", {"svg.hashsalt": "steerx"}]):
        for caption, chart in charts.items():
            svg = io.BytesIO()
            chart(sweep).savefig(svg, format="svg", transparent=True, metadata={"Date": None})
            drawn.append((caption, base64.b64encode(svg.getvalue()).decode()))
    return drawn
