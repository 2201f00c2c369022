import io
import sys
from dataclasses import replace
from xml.etree.ElementTree import fromstring

import numpy as np
import pytest
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure

from steerx import plots
from steerx.evaluation import Sweep
from steerx.probe.evaluation import Evaluation
from tests.reports.helpers import MARKUP, made_sweep, row


def svg_texts(figure):
    svg = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return ["".join(each.itertext()) for each in fromstring(svg.getvalue()).findall(".//{*}text")]


def test_effect_draws_the_scores_in_order_with_intervals_and_the_reference():
    (axes,) = plots.effect(made_sweep()).axes
    line, _, (bars,) = axes.containers[0]
    assert line.get_xydata().tolist() == [[0, 0.25], [5, 0.5], [10, 0.75]]
    assert bars.get_segments()[0].tolist() == [[0, 0.125], [0, 0.5]]
    assert [each.get_ydata()[0] for each in axes.lines if each.get_label() == "prompted"] == [0.625]


def test_tradeoff_draws_on_given_axes_and_tells_two_sweeps_apart():
    figure = Figure()
    axes = figure.subfigures(1, 2)[0].subplots()
    assert plots.tradeoff(made_sweep(), "one", ax=axes) is figure
    plots.tradeoff(made_sweep(), "two", ax=axes)
    one, prompted, two, _ = (container[0] for container in axes.containers)
    assert one.get_xydata().tolist() == [[20, 0.25], [22, 0.5], [30, 0.75]]
    assert prompted.get_xydata().tolist() == [[41, 0.625]]
    assert one.get_color() != two.get_color() and one.get_marker() != two.get_marker()
    assert sorted(text.get_text() for text in axes.get_legend().get_texts()) == ["one", "prompted", "two"]


def test_gibberish_and_long_intervals_leave_room_for_the_other_points():
    wild = replace(row(99.0, 0.5, 5000.0), perplexity_interval=(1e-3, 1e300))
    (axes,) = plots.tradeoff(Sweep((*made_sweep().rows, wild))).axes
    low, high = axes.get_xlim()
    assert axes.get_xscale() == "log" and 5 < low < 20 and 5000 < high < 20000


@pytest.mark.parametrize("positive", [[0.0, 0.1, 3.0, -0.1], [-1.0, -1.0]])
def test_no_bar_of_margins_straddles_zero(positive):
    scores = torch.tensor(positive)
    (axes,) = plots.margins(Evaluation(0.5, 0.5, scores, torch.tensor([-1.0]))).axes
    shares, edges, _ = axes.patches[0].get_data()
    assert shares.sum() == 1
    assert shares[edges[:-1] >= 0].sum() == np.mean(np.array(positive) >= 0)


def test_names_are_drawn_as_written():
    evaluation = Evaluation(1.0, 1.0, torch.ones(2), -torch.ones(3))
    texts = svg_texts(plots.margins(evaluation, (MARKUP, "_low")))
    assert f"{MARKUP} (2)" in texts and " _low (3)" in texts
    assert "$5 or $6" in svg_texts(plots.effect(made_sweep(), "$5 or $6"))


@pytest.mark.parametrize("chart", [plots.effect, plots.tradeoff])
def test_one_text_has_no_interval_and_no_scorer_has_no_chart(chart):
    single = replace(row(1.0, 0.5, 9.0), score_interval=None, perplexity_interval=None)
    assert "prompted" in svg_texts(chart(Sweep((single,), replace(single, strength=None))))
    with pytest.raises(ValueError, match="scorer"):
        chart(Sweep((row(1.0, None, 9.0),)))


def test_charts_need_no_pyplot_and_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    assert "strength" in svg_texts(plots.effect(made_sweep()))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        plots.effect(made_sweep())


def test_damage_has_a_curve_for_each_block_and_a_row_that_stopped_answering_is_crossed_out():
    rows = [
        replace(row(strength, score, 9.0), block=block, relevance=relevance, refusal_rate=refusals)
        for block, strength, score, relevance, refusals in [
            (None, 0.0, 0.2, 0.9, 0.1),
            (3, 2.0, 0.5, 0.8, 0.1),
            (5, 2.0, 0.6, 0.9, 0.5),
            (5, 4.0, 0.7, 0.1, 0.0),
        ]
    ]
    (axes,) = plots.damage(Sweep(tuple(rows))).axes
    drawn = [line.get_ydata().tolist() for line in axes.lines]
    assert drawn == [[0.9, 0.8], [0.1, 0.1], [0.9, 0.9, 0.1], [0.1, 0.5, 0.0]]
    (axes,) = plots.effect(Sweep(tuple(rows))).axes
    assert [each.get_label() for each in axes.containers] == ["block 3", "block 5"]
    (crosses,) = (line for line in axes.lines if line.get_label() == "stopped answering")
    assert crosses.get_xydata().tolist() == [[2, 0.6], [4, 0.7]]
