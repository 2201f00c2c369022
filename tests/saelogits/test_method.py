import pytest
import torch

import steerx
from steerx.hf.structure import Site
from steerx.saelogits import NoLatentFitsError, Power, Verdict
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.saelogits.planted import LATENT, NEGATIVES, POSITIVES, keep_all, planted, random_sae


@pytest.fixture(scope="module")
def world():
    return planted()


def fit(world, **options):
    defaults = {"positives": POSITIVES, "negatives": NEGATIVES, "concept": "abc", "judge": keep_all}
    parts = dict(zip(("model", "tokenizer", "sae"), world, strict=True))
    return steerx.sae_logits(**{**parts, **defaults, **options})


def by_letter(concept, candidates, exclude=()):
    best = {row.tokens[0]: row.latent for row in candidates}
    reasons = {best[letter]: "unwanted" for letter in exclude}
    return Verdict([best[letter] for letter in concept if letter in best and letter not in exclude], reasons)


@pytest.mark.parametrize(
    "ranking", ["power", "additive", "frequency", "magnitude", Power(0.05), [Power(0.05), "magnitude"]]
)
def test_the_ranking_alone_recovers_the_planted_latents(world, ranking):
    vector = fit(world, ranking=ranking, top=3)
    assert {row.latent: row.tokens[0] for row in vector.composition} == {LATENT[x]: x for x in "abc"}


def test_the_vector_is_the_published_weighted_sum(world):
    model, tokenizer, sae = world
    vector = fit(world, concept="bca", judge=by_letter)
    # A letter's activation is its embedding's length, and its top logit is proportional to that too.
    lengths = torch.tensor([2.25, 2.5, 2.0])
    weights = torch.tensor([2.5**2, 2.5**2, 2.0**2]) / lengths
    weights /= weights.norm()
    rows = sae.W_dec[[LATENT[letter] for letter in "bca"]]
    assert [row.latent for row in vector.composition] == [LATENT[letter] for letter in "bca"]
    assert [row.weight for row in vector.composition] == pytest.approx(weights.tolist(), rel=1e-4)
    torch.testing.assert_close(dict(vector.directions), {0: weights @ rows})
    inputs = tokenizer("de", return_tensors="pt")
    with vector.apply(model, 20.0):
        assert tokenizer.decode(model(**inputs).logits[0, -1].argmax()) in "bc"


def test_exclude_reaches_the_judge_and_the_reasons_are_saved(world, tmp_path):
    vector = fit(world, judge=by_letter, exclude=iter(["b"]))
    assert [row.latent for row in vector.composition] == [LATENT["a"], LATENT["c"]]
    assert {row.latent: row.reason for row in vector.dropped}[LATENT["b"]] == "unwanted"
    vector.save(tmp_path / "vector")
    loaded = steerx.SteeringVector.load(tmp_path / "vector")
    assert (loaded.composition, loaded.dropped) == (vector.composition, vector.dropped)


def test_no_latent_fits_and_the_nearest_are_shown(world):
    with pytest.raises(NoLatentFitsError, match="no latent fits 'xyz'") as caught:
        fit(world, concept="xyz", judge=by_letter, top=3)
    assert {row.latent for row in caught.value.nearest} == {LATENT[letter] for letter in "abc"}
    assert all(str(list(row.tokens)) in str(caught.value) for row in caught.value.nearest)
    with pytest.raises(NoLatentFitsError, match="None fires more"):
        fit(world, positives=["d", "e"])


def test_the_output_score_drops_a_latent_that_the_model_ignores():
    model, tokenizer, sae = world = planted()
    model.model.embed_tokens.weight.data[tokenizer.encode(",")] = 3 * sae.W_dec[LATENT["t"]]
    row = sae.W_dec[LATENT["b"]]

    def ignore_b(module, args, output):
        # The last block turns the direction around, which the lens cannot see.
        return output - 2 * (output @ row)[..., None] * row

    model.model.layers[-1].register_forward_hook(ignore_b)
    vector = fit(world, top=3, min_output_score=0.5)
    assert {row.latent for row in vector.composition} == {LATENT["a"], LATENT["c"]}
    assert [(row.latent, "output score" in row.reason) for row in vector.dropped] == [(LATENT["b"], True)]
    with pytest.raises(NoLatentFitsError, match="output score"):
        fit(world, min_output_score=1.0)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "peft", "gemma3_multimodal"])
def test_other_models_in_half_precision(name):
    world = tiny_model(name).bfloat16(), tiny_tokenizer(), random_sae(k=8)
    vector = fit(world, min_output_score=0.0, positions="last")
    total = sum(row.weight * world[2].W_dec[row.latent] for row in vector.composition)
    torch.testing.assert_close(vector.directions[0], total)
    assert total.norm().item() == pytest.approx(1, abs=1e-5)


def unread():
    pytest.fail("the texts were read before the arguments were checked")
    yield


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concept": " "}, "concept"),
        ({"concept": None}, "concept"),
        ({"exclude": "food"}, "exclude"),
        ({"exclude": [""]}, "exclude"),
        ({"exclude": ["food"]}, "exclude=topics"),  # which this judge could not honour
        ({"judge": "a name"}, "judge"),
        ({"judge": tiny_model("gpt2")}, "ChatJudge"),
        ({"ranking": "best"}, "ranking"),
        ({"ranking": []}, "ranking"),
        ({"top": 0}, "top"),
        ({"positions": "first"}, "positions"),
        ({"min_output_score": 2}, "min_output_score"),
        ({"sae": "a folder"}, "SAE.load"),
        ({"sae": random_sae(site=Site("block_output", 5))}, "block 5"),
        ({"sae": random_sae(site=Site("block_input", 0))}, "block's output"),
        ({"sae": random_sae(model_name="gemma-2-2b")}, "allow_transfer"),
        ({"tokenizer": None}, "tokenizer"),
        ({"negatives": "one text"}, "negatives"),
    ],
)
def test_bad_arguments_are_refused_before_any_text_is_read(world, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(world, positives=unread(), **options)


def test_a_transfer_can_be_meant(world):
    assert fit(
        world, sae=random_sae(model_name="gemma-2-2b"), allow_transfer=True, min_output_score=0
    ).composition


@pytest.mark.parametrize(("positives", "message"), [([], "at least 2"), (NEGATIVES, "identical")])
def test_classes_that_cannot_be_told_apart(world, positives, message):
    with pytest.raises(ValueError, match=message):
        fit(world, positives=positives)
