import sys
from dataclasses import replace

import matplotlib
import pytest
import torch

import steerx
from steerx.evaluation import Sweep
from steerx.hf.identity import ModelIdentity
from steerx.reports import SteeredText, SteeredToken
from steerx.vectors import Component, Dropped
from tests.helpers.models import tiny_tokenizer
from tests.reports.helpers import MARKUP, Page, made_sweep, row


@pytest.fixture
def plain_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def steered(*pieces, prompt="It was"):
    return SteeredText(prompt, tuple(SteeredToken(0, text, 0.1, (1.0,), 0.1 * r, r) for text, r in pieces))


def subjects(word):
    parts = [Component(7, -0.5, 1.0, 2.0, (word,))], [Dropped(9, word, tokens=(word,))]
    vector = steerx.SteeringVector({1: torch.ones(4)}, ModelIdentity(name=word), *parts)
    chat = made_sweep(prompt=[{"role": word, "content": word}])
    return [made_sweep(prompt=word, text=word), chat, vector, steered((word, 2.0), prompt=word)]


def test_markup_stays_text_everywhere(plain_install):
    def page(word):
        return Page(steerx.report({f"{word}{n}": each for n, each in enumerate(subjects(word))}, title=word))

    marked, plain = page(MARKUP), page("harmless")
    for found, expected in zip(marked.elements, plain.elements, strict=True):
        shown = {
            name: value and value.replace("'harmless'", repr(MARKUP)).replace("harmless", MARKUP)
            for name, value in expected.items()
        }
        assert found == shown
    notebook = Page(subjects(MARKUP)[-1]._repr_html_())
    assert notebook.texts("token") == notebook.texts("prompt") == [MARKUP]
    assert notebook.texts("td") == [repr(MARKUP), "0.1000", "+1.000", "0.2000"]


def test_invisible_characters_show_and_joiners_still_join(tmp_path):
    html = steerx.report(steered(("a\u202eb\x00\ud83d\n", 1.0), ("👩\u200d🔬", 1.0)), tmp_path / "r.html")
    assert Page(html).texts("token") == ["a\\u202eb\\x00\\ud83d↵\n", "👩\u200d🔬"]
    assert (tmp_path / "r.html").read_bytes() == html.encode()


def test_colours_follow_the_legend_and_a_character_takes_all_its_tokens_change():
    page = Page(
        steerx.report(steered(("a", 4.0), ("b", 0.0), ("c", 1e9), ("", 8.0), ("é", 0.25), ("d", 1.0)))
    )
    legend = {each["text"]: each["style"] for each in page.find("span") if "padding" in each.get("style", "")}
    assert len(set(legend.values())) == 7
    for token, name in zip(page.find("token"), ["×4", "÷8", "×8", "×2", "same"], strict=True):  # noqa: RUF001
        assert legend[name].endswith(token["style"])


def test_without_matplotlib_the_bars_show_scores_and_intervals(plain_install):
    page = Page(steerx.report(made_sweep()))
    assert not page.find("img")
    assert [bar["style"] for bar in page.find("b")] == [
        f"left:0.0%;width:{w}%" for w in (75.0, 25.0, 50.0, 62.5)
    ]
    assert page.find("i")[0]["style"] == "left:62.5%;width:37.5%"
    assert page.texts("reference")[0].split()[:6] == ["prompted", "0.625", "0.500", "to", "0.875", "41.0"]


def test_a_real_sweep_needs_nothing_outside_its_file_and_ignores_the_callers_style(llama, probe):
    control, tokenizer = steerx.SASA(llama, probe), tiny_tokenizer()
    sweep = steerx.sweep(
        llama, tokenizer, control, ["a", "b"], [0, 5], lambda texts: [*map(len, texts)], max_new_tokens=3
    )
    html = steerx.report(sweep)
    page = Page(html)
    assert [each["src"][:19] for each in page.elements if "src" in each] == ["data:image/svg+xml;"] * 3
    assert not page.find("script") and "href" not in html and "url(" not in html
    with matplotlib.rc_context({"text.color": "white"}):
        assert steerx.report(sweep) == html
        assert matplotlib.rcParams["text.color"] == "white"


def test_sweeps_without_scores_or_intervals_or_with_many_texts(plain_install):
    assert "score" not in Page(steerx.report(Sweep((row(0.0, None, 9.0),)))).texts("th")
    single = replace(row(1.0, 0.0, 9.0), score_interval=None, perplexity_interval=None)
    assert not Page(steerx.report(Sweep((single,)))).find("small")
    html = steerx.report(Sweep((replace(single, samples=single.samples * 60),)))
    assert len(Page(html).find("details")) == 50 and "first 50 of 60" in html


def test_a_vector_shows_its_latents_and_why_others_were_dropped():
    cells = [text.strip() for text in Page(steerx.report(subjects("joy")[2])).texts("td")]
    assert cells == ["'joy'", "-0.500", "", "1.00", "2.00", "'joy'", "joy", "0", "0"]
    assert "no SAE latents" in steerx.report(steerx.SteeringVector({0: torch.ones(2)}))


def test_a_bad_subject_leaves_the_old_file(tmp_path, probe):
    path = tmp_path / "r.html"
    path.write_text("old")
    with pytest.raises(TypeError, match="got Probe"):
        steerx.report([made_sweep(), probe], path)
    with pytest.raises(ValueError, match="empty"):
        steerx.report([], path)
    assert path.read_text() == "old"
