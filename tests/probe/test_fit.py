import copy
import gc
import itertools
import tracemalloc

import pytest
import torch
from tokenizers import Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from steerx import Probe
from steerx.hf.structure import Site
from tests.helpers.models import DEPTH, EOS, WIDTH, tiny_model, tiny_tokenizer
from tests.probe.helpers import (
    NEGATIVES,
    POSITIVES,
    PROMPTS,
    assert_same_weight,
    class_states,
    last_block_states,
    pooled_covariance,
    random_texts,
    shrunk_weight,
)

LAST = slice(-1, None)


def both_classes(model, tokenizer, part=slice(1, None)):
    return [class_states(model, tokenizer, texts, part) for texts in (POSITIVES, NEGATIVES)]


def weight_from_ids(model, encode):
    """The oracle's weight, where ``encode(index, text)`` gives the ids and how many of the last are read."""

    def states(texts):
        encoded = itertools.starmap(encode, enumerate(texts))
        return torch.cat([last_block_states(model, ids)[-count:] for ids, count in encoded])

    return shrunk_weight(states(POSITIVES), states(NEGATIVES))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bloom", "mixtral", "mamba", "gemma3_multimodal", "peft"])
def test_fit_is_the_shrunk_discriminant_of_every_prefix_but_the_first(name, tokenizer):
    model = tiny_model(name)
    probe = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES)
    positive, negative = both_classes(model, tokenizer)
    weight = shrunk_weight(positive, negative)
    assert_same_weight(probe.weight, weight)
    assert probe.bias == pytest.approx(float(-weight @ (positive.mean(0) + negative.mean(0)) / 2), abs=1e-4)
    assert probe.site == Site("block_output", DEPTH - 1)
    assert (probe.normalize, probe.weight.dtype) == ("center", torch.float32)


@pytest.mark.parametrize("shrinkage", [0, 0.3, 1])
def test_shrinkage(model, tokenizer, shrinkage):
    probe = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, shrinkage=shrinkage)
    assert_same_weight(probe.weight, shrunk_weight(*both_classes(model, tokenizer), shrinkage))


def test_last_token_only(model, tokenizer):
    probe = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, positions="last")
    assert_same_weight(probe.weight, shrunk_weight(*both_classes(model, tokenizer, LAST)))


def test_toolkit_recipe_with_fewer_examples_than_dimensions(model, tokenizer):
    probe = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, recipe="toolkit")
    positive, negative = both_classes(model, tokenizer, LAST)
    covariance = pooled_covariance(positive, negative)
    ridged = covariance + 1e-6 * covariance.trace() / WIDTH * torch.eye(WIDTH)
    weight = torch.nn.functional.normalize(ridged.inverse() @ (positive.mean(0) - negative.mean(0)), dim=0)
    assert_same_weight(probe.weight, weight)
    assert abs(probe.margins(positive).mean() + probe.margins(negative).mean()) < 1e-3
    assert probe.normalize == "softmax"


@pytest.mark.parametrize(
    ("site", "index"), [(Site("final_norm"), -1), (Site("block_input", 1), 1), (Site("block_output", 0), 1)]
)
def test_fitting_and_use_read_the_recorded_site(model, tokenizer, site, index, tmp_path):
    def states(text):
        ids = torch.tensor([tokenizer.encode(text)])
        return model(ids, output_hidden_states=True).hidden_states[index][0, 1:].detach().double()

    Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, site=site).save(tmp_path / "probe")
    probe = Probe.load(tmp_path / "probe")
    assert probe.site == site
    assert_same_weight(
        probe.weight, shrunk_weight(*(torch.cat([*map(states, c)]) for c in (POSITIVES, NEGATIVES)))
    )
    score = probe.evaluate(model, tokenizer, POSITIVES, NEGATIVES).positive_scores[0]
    assert score == pytest.approx(
        float(states(POSITIVES[0])[-1] @ probe.weight.double()) + probe.bias, abs=1e-4
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_size", [1, 8])
def test_batch_size_and_padding_side_do_not_matter(model, probe, side, batch_size):
    other = Probe.fit(model, tiny_tokenizer(side), POSITIVES, NEGATIVES, batch_size=batch_size)
    assert_same_weight(other.weight, probe.weight)
    assert other.log_odds_scale == pytest.approx(probe.log_odds_scale, rel=1e-3)


@pytest.mark.parametrize(
    ("prompt_format", "prompts", "before", "after"),
    [
        ("raw", PROMPTS, lambda i: PROMPTS[i], ""),
        ("raw", "Shared:", lambda i: "Shared:", ""),
        ("chat_completion", PROMPTS, lambda i: f"[user]{PROMPTS[i]}<eos>[assistant]", ""),
        ("chat_prompt", None, lambda i: "[user]", "<eos>[assistant]"),
    ],
)
def test_prompt_formats_learn_from_what_follows_the_prompt(
    model, tokenizer, prompt_format, prompts, before, after
):
    def encode(index, text):
        return tokenizer.encode(before(index) + text + after), len(tokenizer.encode(text + after))

    probe = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, prompts=prompts, prompt_format=prompt_format)
    assert_same_weight(probe.weight, weight_from_ids(model, encode))


@pytest.mark.parametrize(
    ("prompt_format", "prefix"), [("raw", "<eos>Q"), ("chat_completion", "[user]Q<eos>[assistant]")]
)
def test_a_bos_is_added_to_raw_text_only(model, tokenizer, prompt_format, prefix):
    with_bos = tiny_tokenizer()
    with_bos.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<eos> $A", None, [("<eos>", EOS)]
    )
    probe = Probe.fit(model, with_bos, POSITIVES, NEGATIVES, prompts="Q", prompt_format=prompt_format)
    expected = weight_from_ids(model, lambda _, text: (tokenizer.encode(prefix + text), len(text)))
    assert_same_weight(probe.weight, expected)


def test_a_token_that_spans_the_end_of_the_prompt_is_read(model):
    vocab = {"a": 0, "b": 1, "c": 2, "ab": 3}
    merging = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocab, [("a", "b")])))
    positives, negatives = (["b" + text for text in random_texts(4, "abc", 0)], ["cabbac", "ccba", "cbbb"])
    probe = Probe.fit(model, merging, positives, negatives, prompts="ca")
    positive = class_states(model, merging, ["ca" + text for text in positives], slice(1, None))  # c|ab
    negative = class_states(model, merging, ["ca" + text for text in negatives], slice(2, None))  # c|a|c
    assert_same_weight(probe.weight, shrunk_weight(positive, negative))


def test_one_token_texts_are_given_a_bos(model, tokenizer):
    probe = Probe.fit(model, tokenizer, list("abcdefg"), list("1234567"))
    states = [
        class_states(model, tokenizer, [f"<eos>{c}" for c in chars]) for chars in ("abcdefg", "1234567")
    ]
    assert_same_weight(probe.weight, shrunk_weight(*states))


def test_blank_texts_are_skipped_and_counted(model, tokenizer, probe):
    with pytest.warns(UserWarning, match="2 blank texts"):
        other = Probe.fit(model, tokenizer, ["", *POSITIVES], [*NEGATIVES, " \n"])
    assert_same_weight(other.weight, probe.weight)


@pytest.mark.parametrize(("positions", "settings"), [(8, {}), (512, {"max_length": 8})])
def test_long_texts_keep_their_first_token_and_their_newest(tokenizer, positions, settings):
    def encode(_, text):
        first, *rest = tokenizer.encode("Q:" + text)
        return [first, *rest[-7:]], min(len(text), 7)

    model = tiny_model("gpt2", n_positions=positions)
    with pytest.warns(UserWarning, match="12 texts were longer than 8 tokens"):
        probe = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, prompts="Q:", **settings)
    assert_same_weight(probe.weight, weight_from_ids(model, encode))


@pytest.mark.parametrize("paired", [False, True])
def test_max_examples_cuts_endless_generators(model, tokenizer, paired):
    endless = itertools.cycle(POSITIVES), itertools.cycle(NEGATIVES)
    probe = Probe.fit(
        model, tokenizer, *endless, prompts=itertools.cycle(PROMPTS) if paired else None, max_examples=4
    )
    expected = Probe.fit(
        model, tokenizer, POSITIVES[:4], NEGATIVES[:4], prompts=PROMPTS[:4] if paired else None
    )
    assert torch.equal(probe.weight, expected.weight)


def test_classes_may_differ_in_size(model, tokenizer):
    probe = Probe.fit(model, tokenizer, POSITIVES[:3], iter(NEGATIVES))
    states = [class_states(model, tokenizer, texts) for texts in (POSITIVES[:3], NEGATIVES)]
    assert_same_weight(probe.weight, shrunk_weight(*states))


def test_memory_does_not_grow_with_the_data(model, tokenizer):
    def in_use():
        gc.collect()
        tensors = (
            item for item in gc.get_objects() if type(item) is torch.Tensor and item.layout is torch.strided
        )
        return tracemalloc.get_traced_memory()[0] + sum(tensor.nbytes for tensor in tensors)

    def positives():
        for index in range(400):
            if index in (64, 384):  # at the same place among the texts that are sorted together
                usage.append(in_use())
            yield f"{index:0120}"

    usage = []
    tracemalloc.start()
    try:
        Probe.fit(model, tokenizer, positives(), [f"No {index}" for index in range(400)], batch_size=4)
    finally:
        tracemalloc.stop()
    assert usage[1] - usage[0] < 150_000  # the 320 positives' ids alone take 300,000 bytes


def test_model_and_tokenizer_are_left_alone(probe):
    model, tokenizer = tiny_model("gpt2").train(), tiny_tokenizer()
    tokenizer.pad_token = None
    state, vocabulary = copy.deepcopy(model.state_dict()), tokenizer.backend_tokenizer.to_str()
    attributes = [(type(module), set(vars(module))) for module in model.modules()]
    random_state = torch.get_rng_state()

    other = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES)
    with pytest.raises(TypeError):
        Probe.fit(model, tokenizer, POSITIVES * 5 + [None], NEGATIVES, batch_size=1)

    assert_same_weight(other.weight, probe.weight)  # so dropout was off
    assert not other.weight.requires_grad
    assert attributes == [(type(module), set(vars(module))) for module in model.modules()]
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "left")
    assert tokenizer.backend_tokenizer.to_str() == vocabulary
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_give_nearly_the_same_float32_probe(tokenizer, probe, dtype):
    model = tiny_model("gpt2").to(dtype)
    other = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES)
    assert other.weight.dtype == torch.float32
    assert_same_weight(other.weight, probe.weight, 0.1)
    scores = [p.evaluate(model, tokenizer, POSITIVES, NEGATIVES).positive_scores for p in (probe, other)]
    torch.testing.assert_close(*scores, atol=0.03, rtol=0)


def test_an_offloaded_model(tokenizer, probe, tmp_path):
    model = pytest.importorskip("accelerate").disk_offload(tiny_model("gpt2"), tmp_path, torch.device("cpu"))
    other = Probe.fit(model, tokenizer, POSITIVES, NEGATIVES)
    assert_same_weight(other.weight, probe.weight)
    assert other.identity == probe.identity


def test_a_compiled_model(tokenizer, probe):
    model = torch.compile(tiny_model("gpt2"), backend="eager")
    assert_same_weight(Probe.fit(model, tokenizer, POSITIVES, NEGATIVES).weight, probe.weight)


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (False, False), (None, False)])
def test_progress_bar(model, tokenizer, capsys, progress, shown):
    Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, max_examples=5, progress=progress)
    out, err = capsys.readouterr()
    assert (out, "0/10" in err) == ("", shown)


@pytest.mark.parametrize("settings", [{}, {"positions": "last", "shrinkage": 0}, {"recipe": "toolkit"}])
@pytest.mark.parametrize("classes", [(["ab", "cd"], ["12", "34"]), (["ab"] * 3, ["12"] * 3)])
def test_tiny_and_constant_classes_are_separated(model, tokenizer, classes, settings):
    probe = Probe.fit(model, tokenizer, *classes, **settings)
    assert probe.evaluate(model, tokenizer, *classes).accuracy == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"positives": []}, ValueError, "positives must hold at least 2"),
        ({"negatives": ["one"]}, ValueError, "negatives must hold at least 2"),
        ({"negatives": ["one", ""]}, ValueError, "negatives must hold at least 2"),
        ({"negatives": POSITIVES}, ValueError, "identical"),
        ({"negatives": POSITIVES[::-1] * 2, "recipe": "toolkit"}, ValueError, "identical"),
        (
            {
                "positives": ["a.", "b."],
                "negatives": ["c.", "d."],
                "positions": "last",
                "site": Site("block_input", 0),
            },
            ValueError,
            "same mean state",
        ),
        ({"positives": "a text"}, TypeError, "positives must be a list"),
        ({"positives": {"text": POSITIVES}}, TypeError, "positives must be a list"),
        ({"negatives": None}, TypeError, "negatives must be a list"),
        ({"negatives": ["a", float("nan")]}, TypeError, r"negatives\[1\] must be a str"),
        ({"prompts": 3}, TypeError, "prompts must be a list"),
        ({"prompts": [None] * 7}, TypeError, r"prompts\[0\] must be a str"),
        ({"prompts": PROMPTS[:3]}, ValueError, "prompts has only 3"),
        ({"prompts": PROMPTS, "negatives": NEGATIVES[:4]}, ValueError, "negatives has only 4"),
        ({"prompt_format": "chat"}, ValueError, "prompt_format must be one of"),
        ({"prompt_format": "chat_completion"}, ValueError, "needs prompts"),
        ({"prompt_format": "chat_prompt", "prompts": PROMPTS}, ValueError, "takes no prompts"),
        ({"recipe": "other"}, ValueError, "recipe must be one of"),
        ({"recipe": "toolkit", "shrinkage": 0.5}, ValueError, "fixes shrinkage"),
        ({"shrinkage": 1.5}, ValueError, "shrinkage"),
        ({"shrinkage": float("nan")}, ValueError, "shrinkage"),
        ({"shrinkage": "auto"}, TypeError, "shrinkage"),
        ({"positions": "first"}, ValueError, "positions"),
        ({"site": 1}, TypeError, "site must be a Site"),
        ({"site": Site("block_output", 9)}, ValueError, "block 9"),
        ({"max_examples": 0}, ValueError, "max_examples"),
        ({"max_length": 1}, ValueError, "max_length"),
        ({"batch_size": 2.0}, TypeError, "batch_size"),
        ({"model": "gpt2"}, TypeError, "model must be"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer must be"),
    ],
)
def test_bad_arguments(model, tokenizer, arguments, error, message):
    good = {"model": model, "tokenizer": tokenizer, "positives": POSITIVES, "negatives": NEGATIVES}
    with pytest.raises(error, match=message):
        Probe.fit(**{**good, **arguments})


def test_chat_formats_need_a_template(model):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="chat template"):
        Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, prompt_format="chat_prompt")


def test_a_tokenizer_with_more_tokens_than_the_model(tokenizer):
    model = tiny_model("gpt2", vocab_size=100)
    with pytest.raises(ValueError, match="tokenizer"):
        Probe.fit(model, tokenizer, POSITIVES, NEGATIVES)


def test_overflowing_states_name_the_example(tokenizer):
    model = tiny_model("gpt2")
    model.transformer.wte.weight.data[tokenizer.encode("!")] = torch.inf
    with pytest.raises(ValueError, match=r"NaN or infinite .* negatives\[7\]"):
        Probe.fit(model, tokenizer, POSITIVES, [*NEGATIVES, "oh!"])


def test_features_far_from_zero_lose_no_precision(tokenizer):
    texts = random_texts(40, "abcd", 0), random_texts(40, "cdef", 1)
    model, shifted = tiny_model("gpt2").double(), tiny_model("gpt2").double()
    shifted.transformer.h[-1].mlp.c_proj.bias.data[:4] += 1e5
    assert_same_weight(
        *(Probe.fit(m, tokenizer, *texts, batch_size=4).weight for m in (model, shifted)), 1e-5
    )
