import pytest
import torch
import transformers

import steerx
from steerx.hf import text_logits
from tests.helpers.models import NAMES, VOCAB, longrope, tiny_model, tiny_tokenizer
from tests.helpers.oracle import Forwards, prompts, random_probe
from tests.helpers.scorers import causal, encoder

PROCESSORS = {
    "plain": lambda model: [],
    "SASA": lambda model: [steerx.SASA(model, random_probe(normalize="center"), 1.0, 3)],
    "FUDGE": lambda model: [steerx.FUDGE(model, tiny_tokenizer(), encoder(), top_k=6, include_prompt=False)],
    "ARGS": lambda model: [steerx.ARGS(model, tiny_tokenizer(), causal(chat=True), 0)],
    "RAD and SASA": lambda model: [
        steerx.RAD(model, tiny_tokenizer(), causal(), 1),
        steerx.SASA(model, random_probe()),
    ],
}


def check_equals_sampling(model, processors):
    torch.manual_seed(0)
    inputs, options = (
        prompts(5, 2),
        {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 5},
    )
    output = model.generate(**inputs, logits_processor=processors, do_sample=True, temperature=1.5, **options)
    continuation = output.sequences[:, 5:]
    expected = (
        torch.stack(output.scores, dim=1).log_softmax(dim=-1).gather(2, continuation[..., None])[..., 0]
    )
    warpers = [transformers.TemperatureLogitsWarper(1.5), transformers.TopKLogitsWarper(50)]
    actual = steerx.logprobs(
        model, continuation_ids=continuation, logits_processor=processors + warpers, **inputs
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("processors", PROCESSORS)
def test_it_equals_what_generation_sampled_from(llama, processors):
    check_equals_sampling(llama, PROCESSORS[processors](llama))


@pytest.mark.parametrize("name", NAMES)
def test_every_architecture(name, monkeypatch):
    monkeypatch.setattr(text_logits, "_MAX_ROWS", 4)
    model = tiny_model(name)
    check_equals_sampling(model, PROCESSORS["SASA"](model))


def test_forwards_padding_and_one_prompt_for_all(llama, probe):
    prompt, continuations = torch.tensor([[1, 2, 3]]), torch.tensor([[4, 5, 6], [7, 8, 0]])
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    actual = steerx.logprobs(llama, prompt, continuations.where(mask == 1, -100), continuation_mask=mask)
    logits = llama(torch.cat([prompt.expand(2, -1), continuations], dim=1)).logits[:, 2:-1]
    torch.testing.assert_close(
        actual, logits.log_softmax(-1).gather(2, continuations[..., None])[..., 0] * mask
    )
    sasa = steerx.SASA(llama, probe)
    with Forwards(llama) as shapes:
        steerx.logprobs(llama, prompt, continuations, [sasa])
    assert shapes == [(2, 5), (2, 3)] + [(42, 1)] * 3
    assert steerx.logprobs(llama, prompt, continuations[:, :0]).shape == (2, 0)


def test_a_banned_token_is_impossible(llama):
    only_best = steerx.ValueGuidance(lambda step: torch.zeros(1, 1), top_k=1)
    best = llama(torch.tensor([[1]])).logits[0, -1].argmax().item()
    result = [
        steerx.logprobs(llama, torch.tensor([[1]]), torch.tensor([[t]]), [only_best])
        for t in (best, best - 1)
    ]
    assert torch.cat(result).tolist() == [[0], [-torch.inf]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [[1]]}, "input_ids must be a tensor"),
        ({"input_ids": torch.ones(3, 2, dtype=torch.long)}, "input_ids must have shape"),
        ({"continuation_ids": torch.tensor([[VOCAB]])}, "continuation_ids must be from"),
        ({"continuation_ids": torch.ones(1, 600, dtype=torch.long)}, "512 positions"),
        ({"attention_mask": torch.tensor([[1, 0]])}, "on the left"),
        ({"continuation_mask": torch.ones(5)}, "continuation_mask"),
    ],
)
def test_bad_arguments(arguments, message):
    good = {"input_ids": torch.tensor([[1, 2]]), "continuation_ids": torch.tensor([[3]])}
    with pytest.raises((TypeError, ValueError), match=message):
        steerx.logprobs(tiny_model("gpt2"), **{**good, **arguments})


def test_a_change_of_rotary_scale_inside_the_continuation():
    model, text = tiny_model("phi3", **longrope(12)), prompts(16)["input_ids"]
    expected = [model(text[:, :end]).logits[0, -1].log_softmax(0)[text[0, end]] for end in range(9, 16)]
    torch.testing.assert_close(steerx.logprobs(model, text[:, :9], text[:, 9:])[0], torch.stack(expected))
