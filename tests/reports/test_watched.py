"""`explain` for a probe."""

import pytest

import steerx
from tests.helpers.models import tiny_model, tiny_tokenizer


def test_a_probes_reading_is_shown_token_by_token():
    model, tokenizer, text = tiny_model("llama"), tiny_tokenizer(), "<b>é</b>"
    probe = steerx.Probe.fit(model, tokenizer, ["abc", "bca"], ["123", "231"])
    found, expected = steerx.explain(model, tokenizer, probe, text), probe.watch(model, tokenizer, text)
    assert found.text == text
    assert [token.probability for token in found.tokens] == pytest.approx(expected.tolist())
    for shown in (repr(found), found._repr_html_(), steerx.report(found)):
        assert f"{expected[-1]:.3f}" in shown and "<b>" not in shown
    completion = next(steerx.complete(model, tokenizer, ["Hi"], max_new_tokens=3, seed=0))
    ids = [token.id for token in steerx.explain(model, tokenizer, probe, completion).tokens]
    assert ids == [*completion.prompt_ids, *completion.ids]
