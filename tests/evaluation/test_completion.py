import logging

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import GenerationConfig, PreTrainedTokenizerFast

import steerx
from tests.evaluation.conftest import PROMPTS, make_control
from tests.helpers.models import EOS, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("chat", [None, False])
def test_each_greedy_text_equals_its_solo_run_on_stock_generate(model, tokenizer, chat):
    vector, sasa = make_control("vector", model, tokenizer), make_control("sasa", model, tokenizer)
    options = {"max_new_tokens": 6, "do_sample": False}
    found = steerx.complete(model, tokenizer, PROMPTS, [vector.with_strength(3), sasa], chat=chat, **options)
    for prompt, text in zip(PROMPTS, found, strict=True):
        ids = tokenizer.encode(prompt if chat is False else f"[user]{prompt}<eos>[assistant]")
        with vector.apply(model, 3):
            inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=int)}
            output = model.generate(**inputs, logits_processor=[sasa], **options)[0, len(ids) :]
        assert (text.prompt, text.prompt_ids, text.ids) == (prompt, tuple(ids), tuple(output.tolist()))
        assert text.text == tokenizer.decode(output, skip_special_tokens=True)


def test_the_seed_fixes_the_texts_wherever_a_run_resumes(model, tokenizer):
    def run(seed=0, **options):
        return list(
            steerx.complete(model, tokenizer, ["a"] * 7, seed=seed, max_new_tokens=5, batch_size=2, **options)
        )

    state, whole = torch.get_rng_state(), run()
    assert torch.equal(state, torch.get_rng_state())
    assert len({text.ids for text in whole}) == 7
    assert run(seed=1) != whole
    for start in (0, 2, 3, 7, 9):
        assert run(start=start) == whole[start:]


def test_a_text_ends_with_its_first_eos(model, tokenizer):
    ends = list(range(0, 256, 3))
    texts = list(steerx.complete(model, tokenizer, PROMPTS, max_new_tokens=30, eos_token_id=ends))
    assert len({len(text.ids) for text in texts}) > 1
    assert all(text.ids[-1] in ends and not set(text.ids[:-1]) & set(ends) for text in texts)


def test_a_special_token_in_a_chat_prompt_stays_text(model, tokenizer):
    talk = [{"role": "system", "content": "s"}, {"role": "user", "content": "a<eos>b"}]
    (text,) = steerx.complete(model, tokenizer, [talk], instruction="Be kind.", max_new_tokens=1)
    assert text.prompt_ids.count(EOS) == 2
    assert tokenizer.decode(text.prompt_ids) == "[system]s<eos>[user]Be kind.\n\na<eos>b<eos>[assistant]"


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "at least one prompt"),
        (["a", " "], {}, r"prompts\[1\] is blank"),
        (["a\udcff"], {}, r"prompts\[0\] is not valid Unicode"),
        (["a", None], {}, r"prompts\[1\] must be a str"),
        ({"text": ["a"]}, {}, "prompts must be a list"),
        (["a", "b" * 500], {}, r"prompts\[1\] has 518 tokens"),
        ([[{"role": "user", "content": "a"}]], {"chat": False}, "needs a chat template"),
        (["a"], {"control": "joy"}, "control must be"),
        (["a"], {"control": steerx.ValueGuidance(len, torch.ones(2))}, "a beta for each prompt"),
        (["a"], {"num_return_sequences": 2}, "num_return_sequences cannot be set"),
        (["a"], {"group": 2}, "group must be"),
        (["a"], {"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(model, tokenizer, prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        steerx.complete(model, tokenizer, prompts, **options)


def test_eliciting_keeps_the_pairs_that_differ_and_sorts_them_by_label(tokenizer):
    model, prompts = tiny_model("llama"), [f"q{index}" for index in range(24)]

    def label(text):
        return [True, False, None][sum(map(ord, text)) % 3]

    first, second = (
        [
            text.text
            for text in steerx.complete(model, tokenizer, prompts, instruction=said, seed=0, max_new_tokens=6)
        ]
        for said in ("Up.", "Down.")
    )
    expected = [
        (prompt, *sorted(pair, key=label, reverse=True))
        for prompt, *pair in zip(prompts, first, second, strict=True)
        if set(map(label, pair)) == {True, False}
    ]
    pairs = steerx.elicit(model, tokenizer, prompts, "Up.", "Down.", label, max_new_tokens=6)
    assert list(zip(pairs.prompts, pairs.positives, pairs.negatives, strict=True)) == expected
    assert expected and len(pairs) + len(pairs.rejected) == 24

    with pytest.warns(UserWarning, match="no pair"):
        assert len(steerx.elicit(model, tokenizer, ["q"], "a", "b", bool, max_new_tokens=2).rejected) == 1
    with pytest.raises(TypeError, match=r"True, False or None, got 0\.3"):
        steerx.elicit(model, tokenizer, ["q"], "a", "b", lambda text: 0.3, max_new_tokens=4)


@pytest.mark.parametrize(
    "settings",
    [
        {"stop_strings": [*"abcdefghijklmnopqrstuvwxyz"]},
        {"stop_strings": [*"abcdefghijklmnopqrstuvwxyz"], "eos_token_id": None},
        {"repetition_penalty": 9.0, "sequence_bias": {(0,): 9.0}},
        {"num_beams": 3, "max_length": 4},
    ],
)
def test_a_batch_gives_the_solo_texts_under_the_models_own_settings(tokenizer, settings, caplog, monkeypatch):
    model, options = tiny_model("gpt2"), {"max_new_tokens": 8, "do_sample": False}
    model.generation_config.update(**settings)
    solos = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, num_beams=1, tokenizer=tokenizer, **options)
        solos.append(tuple(output[0, inputs.input_ids.shape[1] :].tolist()))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    found = steerx.complete(model.train(), tokenizer, PROMPTS, chat=False, **options)
    assert [text.ids for text in found] == solos
    assert model.training and "max_length" not in caplog.text


def test_a_generation_config_can_turn_sampling_off(model, tokenizer):
    greedy, configured = (
        list(steerx.complete(model, tokenizer, ["a"], max_new_tokens=5, **options))
        for options in ({"do_sample": False}, {"generation_config": GenerationConfig(do_sample=False)})
    )
    assert configured == greedy


def test_a_templated_prompt_gets_no_second_bos(model):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<eos> $A", None, [("<eos>", EOS)]
    )
    texts = steerx.complete(model, tokenizer, ["a", "<eos>a"], chat=False, max_new_tokens=1)
    assert [text.prompt_ids for text in texts] == [(EOS, tokenizer.convert_tokens_to_ids("a"))] * 2


def test_characters_that_are_spelled_in_bytes_survive_the_end_of_the_prompt(model):
    core = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    core.decoder = decoders.ByteFallback()
    tokenizer, forced = PreTrainedTokenizerFast(tokenizer_object=core), [*"日本語".encode()]
    options = {"max_new_tokens": 3, "prefix_allowed_tokens_fn": lambda row, ids: [forced[len(ids)]]}
    assert next(steerx.complete(model, tokenizer, ["日本"], **options)).text == "語"
