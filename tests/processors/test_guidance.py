"""ValueGuidance on its own, with values that need no model."""

import pytest
import torch

import steerx
from tests.helpers.oracle import prompts

INF = torch.inf
IDS = torch.zeros(1, 3, dtype=torch.long)


def by_id(step):
    return step.candidate_ids.float()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 2}, [-INF, 4, -INF, 5]),
        ({"top_k": 2, "beta": 2.0, "mask_non_candidates": False}, [0, 5, 1, 8]),
        ({"top_k": 3, "normalize": "minmax"}, [-INF, 3, 1.5, 3]),
        ({"top_k": 3, "normalize": "minmax", "invert": True}, [-INF, 4, 1.5, 2]),
        ({"top_k": None, "normalize": "clamp"}, [0, 4, 2, 3]),
        ({"top_p": 0.8}, [-INF, 4, -INF, 5]),
        ({"top_k": None, "max_candidates": 1}, [-INF, 4, -INF, -INF]),
    ],
)
def test_the_shift(settings, expected):
    scores = torch.tensor([[0.0, 3, 1, 2]])
    assert steerx.ValueGuidance(by_id, **settings)(IDS, scores)[0].tolist() == expected
    assert scores.tolist() == [[0, 3, 1, 2]]


def test_bans_stay_and_rows_differ_in_count():
    scores, steps, trace = torch.full((3, 50), -INF), [], []
    scores[0, [4, 9, 30]], scores[1, 7] = torch.tensor([1.0, 2, 3]), 0

    def value(step):
        steps.append(step)
        return torch.ones(step.candidate_ids.shape)

    guidance = steerx.ValueGuidance(value, 3.0, normalize="softmax", mask_non_candidates=False, trace=trace)
    steered = guidance(IDS.expand(3, -1), scores)
    assert torch.equal(steered.isinf(), scores.isinf())
    assert steered[0, [4, 9, 30]].tolist() == pytest.approx([2, 3, 4]) and steered[1, 7] == 3
    assert steps[0].candidate_ids.tolist() == [[30, 9, 4], [7, 7, 7], [0, 0, 0]]
    assert steps[0].active.sum(dim=1).tolist() == trace[0].counts.tolist() == [3, 1, 0]


def test_the_trace(llama):
    trace = []
    guidance = steerx.ValueGuidance(by_id, top_k=3, normalize="minmax", trace=trace)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    output = llama.generate(**prompts(5, 2), logits_processor=[guidance], **options)
    assert [step.prefix_length for step in trace] == [5, 6, 7, 8]
    for step, logits in zip(trace, output.logits, strict=True):
        best = logits.topk(3)
        assert torch.equal(step.candidate_ids, best.indices) and torch.equal(step.scores, best.values)
        assert torch.equal(step.values, best.indices.float())
        assert step.normalized.amin(dim=1).tolist() == [0, 0] and step.normalized.amax(dim=1).tolist() == [
            1,
            1,
        ]


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static"}]
)
def test_a_value_is_told_the_padding_and_the_prompt(llama, run, options):
    steps, inputs = [], prompts(5, 2)
    run(
        llama, [steerx.ValueGuidance(lambda step: steps.append(step) or by_id(step) * 0)], **inputs, **options
    )
    mask = inputs["attention_mask"].repeat_interleave(options.get("num_beams", 1), dim=0)
    for count, step in enumerate(steps):
        assert step.prompt_length == 5
        assert torch.equal(step.attention_mask, torch.nn.functional.pad(mask, (0, count), value=1))


def test_a_beta_for_each_prompt():
    steered = steerx.ValueGuidance(by_id, torch.tensor([1.0, -2]))(IDS.expand(4, -1), torch.zeros(4, 2))
    assert steered[:, 1].tolist() == [1, 1, -2, -2]
    with pytest.raises(ValueError, match="beta has 2 entries, for 3 rows"):
        steerx.ValueGuidance(by_id, torch.ones(2))(IDS.expand(3, -1), torch.zeros(3, 2))


def test_nan_is_an_error_and_infinity_is_a_limit():
    with pytest.raises(ValueError, match="scores contain NaN"):
        steerx.ValueGuidance(by_id)(IDS, torch.tensor([[0, torch.nan]]))
    with pytest.raises(ValueError, match="value returned NaN"):
        steerx.ValueGuidance(lambda step: by_id(step) / 0)(IDS, torch.zeros(1, 2))
    assert steerx.ValueGuidance(by_id)(IDS, torch.tensor([[INF, 0]])).tolist() == [[INF, 1]]
    steered = steerx.ValueGuidance(lambda step: torch.tensor([[-INF, INF]]))(IDS, torch.zeros(1, 2))
    assert steered.softmax(dim=1).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    "settings",
    [
        {"value": 3},
        {"beta": "1"},
        {"beta": float("nan")},
        {"beta": torch.ones(2, 2)},
        {"top_k": 0},
        {"top_p": 1.5},
        {"max_candidates": -1},
        {"normalize": "zscore"},
        {"invert": "no"},
        {"trace": True},
    ],
    ids=str,
)
def test_bad_settings_are_named_at_once(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        steerx.ValueGuidance(**{"value": by_id, **settings})


@pytest.mark.parametrize(
    ("value", "input_ids", "scores", "message"),
    [
        (by_id, IDS[0], torch.zeros(1, 4), "input_ids must have two"),
        (by_id, IDS.float(), torch.zeros(1, 4), "input_ids must hold integers"),
        (by_id, IDS, torch.zeros(2, 4), "1 rows and scores has 2"),
        (by_id, IDS, [[0.0]], "scores must be a tensor"),
        (lambda step: [1.0], IDS, torch.zeros(1, 4), "value must return a tensor"),
        (lambda step: torch.zeros(4), IDS, torch.zeros(1, 4), r"value must return shape \[1, 4\]"),
    ],
)
def test_bad_calls(value, input_ids, scores, message):
    with pytest.raises((ValueError, TypeError), match=message):
        steerx.ValueGuidance(value)(input_ids, scores)


def test_settings_can_change_and_betas_are_counted(llama, run):
    guidance = steerx.ValueGuidance(by_id)
    guidance.top_k = 1
    assert guidance(IDS, torch.zeros(1, 4)).isfinite().sum() == 1
    guidance.beta = torch.ones(2)
    with pytest.raises(ValueError, match="2 entries, for 4 prompts"):
        run(llama, [guidance], **prompts(2, 2, 2, 2))
