"""Charts, with the ``plot`` extra. Each returns its Figure, draws on ``ax`` if given, and needs no pyplot."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from steerx._support.extras import require
from steerx.evaluation import Sweep, SweepRow
from steerx.probe.evaluation import Evaluation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
BLUE, VERMILION = "#0072b2", "#d55e00"
_STYLES = [(BLUE, "o"), (VERMILION, "s"), ("#009e73", "^"), ("#cc79a7", "v"), ("#e69f00", "P")]
_GREY = "#666666"


def margins(
    evaluation: Evaluation, names: tuple[str, str] = ("positive", "negative"), *, ax: Axes | None = None
) -> Figure:
    """Histograms of each class's margins, from what `Probe.evaluate` returns."""
    if not isinstance(evaluation, Evaluation):
        raise TypeError(f"evaluation must come from probe.evaluate, got {type(evaluation).__name__}")
    if isinstance(names, str) or len(names) != 2:
        raise ValueError(f"names must be the positive and the negative class's, got {names!r}")
    classes = [scores.double().numpy() for scores in (evaluation.positive_scores, evaluation.negative_scores)]
    both = np.concatenate(classes)
    if not np.isfinite(both).all():
        raise ValueError("evaluation holds margins that are not finite")
    # One edge is at 0, so that no bar mixes texts that the probe classes differently.
    width = np.diff(np.histogram_bin_edges(both, "rice"))[0] / 2
    edges = width * np.arange(np.floor(both.min() / width) - 1, np.floor(both.max() / width) + 3)
    axes = _axes(ax, "margin", "share of the class")
    for scores, name, colour, hatch in zip(classes, names, (BLUE, VERMILION), ("", "//"), strict=True):
        shares = np.histogram(scores, edges)[0] / len(scores)
        style = {"facecolor": f"{colour}55", "edgecolor": colour, "linewidth": 1.2, "hatch": hatch}
        axes.stairs(shares, edges, fill=True, label=_literal(f"{name} ({len(scores):,})"), **style)
    axes.axvline(0, ymax=0.88, color=_GREY, linestyle="--", label=f"accuracy {evaluation.accuracy:.2f}")
    return _finished(axes)


def effect(sweep: Sweep, label: str = "steered", *, ax: Axes | None = None) -> Figure:
    """The score at each strength with its interval, and the prompted model's as a band.

    A sweep over blocks gets a curve for each. Points at which the model stopped answering are crossed out.
    """
    curves = _curves(sweep, label)
    axes = _axes(ax, "strength", "score")
    for name, rows in curves.items():
        _series(axes, [row.strength for row in rows], rows, name)
    _cross_out(axes, sweep, "strength")
    if (reference := sweep.reference) is not None:
        axes.axhline(reference.score, color=_GREY, linestyle="--", label="prompted")
        if reference.score_interval:
            axes.axhspan(*reference.score_interval, color=_GREY, alpha=0.15, linewidth=0)
    return _finished(axes)


def tradeoff(sweep: Sweep, label: str = "steered", *, ax: Axes | None = None) -> Figure:
    """The score against the perplexity under the plain model, with each point's strength beside it."""
    curves = _curves(sweep, label)
    axes = _axes(ax, "perplexity under the plain model", "score")
    for name, rows in curves.items():
        _series(axes, [row.perplexity for row in rows], rows, name, xerr=_errors(rows, "perplexity"))
    _cross_out(axes, sweep, "perplexity")
    for each in sweep.rows:
        point = (each.perplexity, each.score)
        axes.annotate(f"{each.strength:.3g}", point, (5, 5), textcoords="offset points", fontsize="small")
    if (row := sweep.reference) is not None:
        errors = (_errors([row], name) for name in ("score", "perplexity"))
        axes.errorbar(
            [row.perplexity], [row.score], *errors, "D", color=_GREY, elinewidth=0.8, label="prompted"
        )
    # Gibberish, or the long interval of a few texts, would squeeze all else into a corner.
    points = np.concatenate([each[0].get_xdata() for each in axes.containers]).astype(float)
    low, high = np.clip(axes.dataLim.intervalx, points.min() / 2, points.max() * 2)
    axes.set(xlim=(low / 1.05, high * 1.05), xscale="log" if points.max() > 10 * points.min() else "linear")
    return _finished(axes)


def damage(sweep: Sweep, label: str = "steered", *, ax: Axes | None = None) -> Figure:
    """The relevance, as a solid line, and the refusal rate, as a dotted one, at each strength."""
    curves = _curves(sweep, label, scored=False)
    axes = _axes(ax, "strength", "relevant (solid), refusals (dotted)")
    for name, rows in curves.items():
        colour, marker = _STYLES[len(axes.lines) // 2 % len(_STYLES)]
        strengths, style = [row.strength for row in rows], {"color": colour, "marker": marker}
        axes.plot(strengths, np.array([row.relevance for row in rows], float), label=_literal(name), **style)
        axes.plot(strengths, [row.refusal_rate for row in rows], ":", markerfacecolor="none", **style)
    axes.set(ylim=(-0.05, 1.05), yticks=np.linspace(0, 1, 5))
    axes.yaxis.set_major_formatter("{x:.0%}")
    return _finished(axes)


def _curves(sweep: Sweep, label: str, scored: bool = True) -> dict[str, list[Any]]:
    """Rows by strength, under a name for each block. The plain row is in every curve."""
    if not isinstance(sweep, Sweep):
        raise TypeError(f"sweep must come from steerx.sweep, got {type(sweep).__name__}")
    if scored and any(row.score is None for row in sweep.rows):
        raise ValueError("the sweep has no scores to draw: give steerx.sweep a scorer")
    rows = sorted(sweep.rows, key=lambda row: row.strength or 0)
    blocks = sorted({row.block for row in rows if row.block is not None})
    prefix = "" if label == "steered" else f"{label}, "
    curves = {
        f"{prefix}block {block}": [row for row in rows if row.block in (None, block)] for block in blocks
    }
    return curves or {label: rows}


def _cross_out(axes: Any, sweep: Sweep, x: str) -> None:
    """A high score means nothing where the model no longer answers."""
    if points := [(getattr(row, x), row.score) for row in sweep.rows if sweep.stopped_answering(row)]:
        axes.plot(*zip(*points, strict=True), "kx", markersize=13, zorder=3, label="stopped answering")


def _axes(ax: Axes | None, x: str, y: str) -> Any:
    axes = ax
    if axes is None:
        axes = require("matplotlib.figure", "plot").Figure((5, 3.4), layout="constrained").subplots()
        axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel=x, ylabel=y)
    return axes


def _series(axes: Any, x: list[float], rows: list[Any], label: str, xerr: Any = None) -> None:
    earlier = sum(each.get_label() != "prompted" for each in axes.containers)
    colour, marker = _STYLES[earlier % len(_STYLES)]
    style = {"color": colour, "marker": marker, "ecolor": f"{colour}88", "elinewidth": 1}
    axes.errorbar(
        x, [row.score for row in rows], _errors(rows, "score"), xerr, label=_literal(label), **style
    )


def _errors(rows: list[SweepRow], name: str) -> Any:
    """``[2, rows]``: how far each interval reaches below and above. A missing one is not drawn."""
    centres = np.array([getattr(row, name) for row in rows])
    ends = np.array([getattr(row, f"{name}_interval") or (np.nan, np.nan) for row in rows])
    return abs(ends.T - centres)


def _literal(text: str) -> str:
    """matplotlib reads what is between dollars as a formula, and hides a label that begins with "_"."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def _finished(axes: Any) -> Figure:
    handles, labels = axes.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))  # sweeps on one chart share "prompted"
    # The legend gets room of its own, since matplotlib's search for an empty spot does not see error bars.
    bottom, top = axes.get_ylim()
    axes.set_ylim(top=top + 0.1 * (top - bottom) * math.ceil(len(entries) / 3), auto=True)
    style = {"loc": "upper left", "ncols": 3, "frameon": False, "fontsize": "small", "borderaxespad": 0.1}
    axes.legend(entries.values(), entries.keys(), **style).set_in_layout(False)
    return axes.get_figure(root=True)
