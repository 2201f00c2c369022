import pytest
import torch
from torch.testing import assert_close

from steerx import Probe, SteeringVector
from steerx.hf.structure import Site
from tests.helpers import oracle
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.probe.helpers import NEGATIVES, POSITIVES, PROMPTS
from tests.vectors.helpers import random_vector

TOKENIZER = tiny_tokenizer()


@torch.no_grad()
def block_states(model, ids, block):
    """[T, H] of one text alone."""
    seen = []
    with oracle.blocks_of(model)[block].register_forward_hook(lambda _, __, output: seen.append(output)):
        model(input_ids=torch.tensor([ids]), use_cache=False)
    return (seen[0][0] if isinstance(seen[0], tuple) else seen[0])[0]


def unit_gap(positive, negative):
    gap = torch.cat(positive).mean(dim=0) - torch.cat(negative).mean(dim=0)
    return gap / gap.norm()


@pytest.mark.parametrize("positions", ["all", "last"])
@pytest.mark.parametrize("name", ["gpt2", "bloom", "mixtral", "gemma3_multimodal", "peft"])
def test_it_is_the_unit_difference_in_means_before_the_final_norm_and_without_position_0(name, positions):
    model, part = tiny_model(name), slice(1, None) if positions == "all" else slice(-1, None)
    classes = POSITIVES[:3], NEGATIVES[:2]
    with oracle.Forwards(model) as shapes:
        vector = SteeringVector.fit(model, TOKENIZER, *classes, "all", positions=positions)
    assert len(shapes) == 1 and list(vector.directions) == [0, 1] and oracle.untouched(model)
    for block, direction in vector.directions.items():
        states = [[block_states(model, TOKENIZER.encode(t), block)[part] for t in texts] for texts in classes]
        assert_close(direction, unit_gap(*states), atol=1e-5, rtol=0)
    vector.check_model(model)


def test_batch_size_and_padding_side_do_not_matter(llama):
    first, *others = (
        SteeringVector.fit(llama, tiny_tokenizer(side), iter(POSITIVES), iter(NEGATIVES), batch_size=size)
        for size, side in [(1, "left"), (8, "left"), (8, "right")]
    )
    for other in others:
        assert_close(other.directions, first.directions, atol=1e-5, rtol=0)


def test_only_the_answers_are_averaged(llama):
    options = {"prompts": PROMPTS, "prompt_format": "chat_completion"}
    vector = SteeringVector.fit(llama, TOKENIZER, POSITIVES, NEGATIVES, 0, **options)
    states = [
        [
            block_states(llama, TOKENIZER.encode(f"[user]{prompt}<eos>[assistant]{text}"), 0)[-len(text) :]
            for prompt, text in zip(PROMPTS, texts, strict=True)
        ]
        for texts in (POSITIVES, NEGATIVES)
    ]
    assert_close(vector.directions[0], unit_gap(*states), atol=1e-5, rtol=0)


def test_texts_of_one_token_follow_a_bos(llama):
    vector, bos = SteeringVector.fit(llama, TOKENIZER, ["a", "b"], ["c", "d"]), TOKENIZER.bos_token_id
    states = [[block_states(llama, [bos, *TOKENIZER.encode(t)], 1)[1:] for t in ts] for ts in ("ab", "cd")]
    assert_close(vector.directions[1], unit_gap(*states), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("layers", "blocks"), [(None, [2]), (1, [1]), ([-1, 0, 3], [0, 3]), (torch.arange(2), [0, 1])]
)
def test_layers_and_that_later_blocks_do_not_run(layers, blocks):
    model, ran = tiny_model("llama", num_hidden_layers=4), []
    for index, block in enumerate(model.model.layers):
        block.register_forward_pre_hook(lambda *_, index=index: ran.append(index))
    assert list(SteeringVector.fit(model, TOKENIZER, POSITIVES, NEGATIVES, layers).directions) == blocks
    assert max(ran) == blocks[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"positives": []}, "positives must hold at least 2"),
        ({"negatives": ["one"]}, "negatives must hold at least 2"),
        ({"negatives": POSITIVES[::-1]}, "identical"),
        ({"positives": "a text"}, "positives must be a list"),
        ({"layers": 2}, "block 2 does not exist"),
        ({"layers": -3}, "layers must be at least -2"),
        ({"layers": []}, "at least one block"),
        ({"layers": "last"}, "layers must be a block"),
        ({"layers": [0.5]}, "layers must be an int"),
        ({"positions": "response"}, "positions must be one of"),
    ],
)
def test_bad_arguments(llama, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SteeringVector.fit(llama, TOKENIZER, **{"positives": POSITIVES, "negatives": NEGATIVES, **arguments})


def test_classes_with_equal_states_are_an_error(llama):
    llama.model.embed_tokens.weight.data[:] = 1
    with pytest.raises(ValueError, match="same mean state"):
        SteeringVector.fit(llama, TOKENIZER, ["ab", "cd"], ["ef", "gh"])


def test_a_set_cannot_be_paired_with_prompts(llama):
    with pytest.raises(TypeError, match="negatives must not be a set"):
        SteeringVector.fit(llama, TOKENIZER, ["ab", "cd"], {"ef", "gh"}, prompts=["1", "2"])


@pytest.mark.parametrize("options", [{"positions": "response"}, {"strength": [1, 2]}])
def test_steering_that_would_depend_on_the_batch_is_refused(llama, options):
    with random_vector().apply(llama, **options), pytest.raises(ValueError, match="is being steered"):
        SteeringVector.fit(llama, TOKENIZER, POSITIVES, NEGATIVES, batch_size=2)


def test_a_site_of_another_width_is_refused():
    model = tiny_model("opt", ffn_dim=48, word_embed_proj_dim=16)
    with pytest.raises(ValueError, match="have width 16"):
        Probe.fit(model, TOKENIZER, POSITIVES, NEGATIVES, site=Site("final_norm"))
