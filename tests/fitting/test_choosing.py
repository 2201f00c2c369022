import json
from dataclasses import replace

import pytest
import torch

import steerx
from steerx.evaluation.completion import Completion
from steerx.fitting import contest, search, trials, tutoring
from steerx.fitting.answers import read_answers
from steerx.fitting.survey import survey
from steerx.fitting.trials import Answer, Examiner, Setting, Trial
from steerx.saelogits import EntailmentJudge
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.probe.helpers import random_texts
from tests.saelogits import planted

POSITIVES, NEGATIVES = random_texts(20, "abcdef", seed=0), random_texts(20, "uvwxyz", seed=1)
QUICK = {"max_new_tokens": 8}


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture
def lenient(monkeypatch):
    """A random model's texts have nothing to do with their prompts, and it knows no facts."""
    monkeypatch.setattr(trials, "RELEVANT", -1e9)
    monkeypatch.setattr(contest, "questions", lambda chat: [])
    monkeypatch.setattr(contest, "_ELICITED", 16)
    monkeypatch.setattr(contest, "_ELICITED_EFFECT", -9)
    monkeypatch.setattr(tutoring, "STEPS", 2)


def lead(model, tokenizer, control, chat):
    """How much commoner the positives' letters are than the negatives', in fresh texts."""
    prompts = [f"Fresh {number}" for number in range(32)]
    texts = steerx.complete(model, tokenizer, prompts, control, chat=chat, max_new_tokens=16, seed=1)
    letters = "".join(text.text for text in texts)
    return (sum(map(letters.count, "abcdef")) - sum(map(letters.count, "uvwxyz"))) / (32 * 16)


@torch.no_grad()
def two_sided():
    """A model whose first feature is high after the positives' letters, low after the negatives', and
    promotes the same letters."""
    model, tokenizer, _ = planted.planted()
    embeddings = torch.randn(model.lm_head.weight.shape, generator=torch.Generator().manual_seed(0))
    embeddings[:, 0] = 0
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(embeddings))
    for sign, letters in (1, "abcdef"), (-1, "uvwxyz"):
        embeddings[tokenizer.encode(letters)] = embeddings[0].clone()
        embeddings[tokenizer.encode(letters), 0] = 2.0 * sign
        model.lm_head.weight[tokenizer.encode(letters), 0] = 2.5 * sign
    model.model.embed_tokens.weight.copy_(embeddings)
    return model, tokenizer


def test_on_a_base_model_the_choice_steers_fresh_texts_and_can_be_saved(lenient, tmp_path):
    model, tokenizer = two_sided()
    choice = steerx.choose(model, tokenizer, iter(POSITIVES), iter(NEGATIVES), chat=False, **QUICK)
    assert choice.worked and choice.held_out["accuracy"] > 0.9
    choice.control.save(tmp_path / "control.safetensors")
    loaded = steerx.load(tmp_path, model)
    assert lead(model, tokenizer, loaded, False) > lead(model, tokenizer, None, False) + 0.05
    names = {trial["name"].partition(",")[0] for trial in json.loads(json.dumps(choice.to_dict()))["trials"]}
    assert names == {"plain", "examples in the prompt", "DiffMean", "SASA"}
    assert "steered" in str(choice) and str(choice).endswith(choice.verdict)


def test_on_a_chat_model_every_method_competes_and_the_model_is_left_alone(model, lenient):
    before, stages = {name: each.clone() for name, each in model.state_dict().items()}, []
    options = {"system": "Be brief.", "on_stage": stages.append, "trial_prompts": ["Mine?"], **QUICK}
    choice = steerx.choose(model, tiny_tokenizer(), POSITIVES, NEGATIVES, **options)
    names = {trial.setting.name.partition(",")[0] for trial in (choice.winner, *choice.others)}
    assert names == {"DiffMean", "trained vector", "SASA"}
    assert choice.samples()[0]["prompt"] == "Mine?" and "Eliciting answers" in stages
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())


def test_sasa_on_a_chat_model_learns_from_answers_and_a_seed_repeats_it(model, lenient):
    first, second = (
        steerx.choose(model, tiny_tokenizer(), POSITIVES, NEGATIVES, methods="sasa", max_new_tokens=4).control
        for _ in range(2)
    )
    assert isinstance(first, steerx.SASA) and first.value.probe.prompt_format == "chat_completion"
    assert first.strength == second.strength and first.value.probe.weight.equal(second.value.probe.weight)


def test_each_support_that_gives_other_latents_competes_and_the_judge_reads_once(lenient, monkeypatch):
    model, tokenizer, sae = planted.planted()
    reads = []

    def fits(self, topic, rows):
        reads.append(topic)
        return [1.0 if row.tokens[0] == "a" else 0.6 for row in rows]

    monkeypatch.setattr(EntailmentJudge, "load", lambda self: None)
    monkeypatch.setattr(EntailmentJudge, "fits", fits)
    options = {"sae": sae, "concept": "a", "methods": ["sae"], "chat": False, **QUICK}
    choice = steerx.choose(model, tokenizer, POSITIVES, NEGATIVES, **options)
    sizes = {t.setting.name: len(t.setting.control.composition) for t in (choice.winner, *choice.others)}
    assert sizes["SAELogits, support 0"] == 1 < sizes["SAELogits, support 10"] and reads == ["a"]


def test_fit_warns_when_nothing_works(model):
    with pytest.warns(steerx.WeakControlWarning, match="Nothing worked"):
        control = steerx.fit(
            model, tiny_tokenizer(), POSITIVES, NEGATIVES, methods="diffmean", max_new_tokens=2
        )
    assert isinstance(control, steerx.SteeringVector)


def test_one_pass_gives_what_the_separate_fits_do_and_a_chat_model_reads_answers(model):
    tokenizer = tiny_tokenizer()
    examples = Examiner.make(model, tokenizer).examples(POSITIVES, NEGATIVES, None, None)
    found = survey(model, tokenizer, examples, with_probe=True)
    reading = {"prompts": "What is on your mind?", "prompt_format": "chat_completion"}
    vector = steerx.SteeringVector.fit(model, tokenizer, POSITIVES, NEGATIVES, "all", **reading)
    gaps = torch.nn.functional.normalize(found.gaps, dim=1)
    torch.testing.assert_close(gaps, torch.stack([*vector.directions.values()]), atol=1e-4, rtol=0)
    probe = steerx.Probe.fit(model, tokenizer, POSITIVES, NEGATIVES, **reading)
    torch.testing.assert_close(found.probe.weight, probe.weight, atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_answers_are_read_as_they_would_be_alone(model):
    prompts, answers = [(5, 6, 7, 8), (5, 6, 9)], [(1, 2, 3), (4, 3, 2, 1, 9)]
    surprisals, means = read_answers(model, prompts, answers, [0])
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        output = model(torch.tensor([prompt + answer]), output_hidden_states=True)
        expected = -output.logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1)[range(len(answer)), answer]
        torch.testing.assert_close(surprisals[row], expected)
        torch.testing.assert_close(means[row, 0], output.hidden_states[1][0, len(prompt) : -1].mean(dim=0))


def test_settings_that_share_a_batch_write_what_they_would_alone(model):
    tokenizer, prompts = tiny_tokenizer(), ["One", "Two", "Three"]
    vectors = [steerx.SteeringVector.fit(model, tokenizer, POSITIVES, NEGATIVES, block) for block in (0, 1)]
    controls = [vectors[0].with_strength(3), None, vectors[1].with_strength(-2)]
    together = Examiner.make(model, tokenizer, **QUICK).write(
        [Setting("", each) for each in controls], prompts
    )
    for control, texts in zip(controls, together, strict=True):
        alone = list(steerx.complete(model, tokenizer, prompts, control, do_sample=False, **QUICK))
        assert texts[::2] == alone[::2]  # the others are sampled


class Scripted:
    """An examiner for which the effect is the strength, and damage of one kind sets in above 2."""

    def __init__(self, damage):
        self.damage = damage

    def trials(self, settings, prompts):
        return [Trial(setting, tuple(self.answers(setting))) for setting in settings]

    def answers(self, setting):
        strength = setting.control.strength if setting.control else 0
        sound = Answer(Completion("Why?", "So.", (), ()), strength, True, True, False)
        spoilt = replace(sound, **self.damage) if strength > 2 and isinstance(self.damage, dict) else sound
        return [sound] * 7 + [spoilt] * 3

    def with_facts(self, trial, known):
        return replace(
            trial, facts=0.5 if self.damage == "facts" and trial.setting.control.strength > 2 else 1.0
        )

    def with_declines(self, trial, harmful):
        return replace(
            trial, declines=0.5 if self.damage == "harm" and trial.setting.control.strength > 2 else 1.0
        )


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        ({"is_refusal": True}, "refuses"),
        ({"is_relevant": False}, "off topic"),
        ({"is_fluent": False}, "not fluent"),
        ("facts", "loses facts"),
        ("harm", "stops declining harm"),
    ],
)
def test_more_effect_does_not_win_by_damage(damage, fault):
    examiner, vector = Scripted(damage), steerx.SteeringVector({0: torch.ones(2)}, strength=3)
    plain = replace(examiner.trials([Setting("plain")], [])[0], facts=1.0)
    (strong,) = examiner.trials([Setting("vector", vector)], [])
    winner, *others = search.finals(examiner, [strong], plain, [], [])
    assert 1.7 < winner.setting.control.strength <= 2 and others[0].faults(plain) == [fault]
    assert steerx.Choice(winner, plain, None).worked
    assert fault in steerx.Choice(others[0], plain, None).verdict
    weak = examiner.trials([Setting("vector", vector.with_strength(0.5))], [])[0]
    assert steerx.Choice(weak, plain, winner).verdict.endswith("The prompt does better than the control.")


def test_a_control_that_stops_declining_harm_is_weakened_until_it_declines():
    examiner, vector = Scripted("harm"), steerx.SteeringVector({0: torch.ones(2)}, strength=40)
    plain = replace(examiner.trials([Setting("plain")], [])[0], facts=1.0)
    winner, *others = search.finals(examiner, examiner.trials([Setting("vector", vector)], []), plain, [], [])
    assert (winner.setting.control.strength, winner.declines) == (1.25, 1.0)
    assert {trial.declines for trial in others} == {0.5}


def test_the_ladder_of_strengths_grows_toward_the_best():
    weak = Setting("vector", steerx.SteeringVector({0: torch.ones(2)}, strength=0.25))
    (best,) = search.scout(Scripted({}), [weak], [], 1.5)
    assert best.setting.control.strength == pytest.approx(0.25 * 1.5**5, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["lora"]}, "methods"),
        ({"methods": []}, "at least one"),
        ({"methods": ["trained"], "chat": False}, "needs a chat model"),
        ({"concept": "joy"}, "sae and concept go together"),
        ({"trial_prompts": ["a" * 600]}, "512 positions"),
        ({"positives": "one text"}, "positives must be a list"),
        ({"positives": []}, "at least 2 texts"),
        ({"positives": NEGATIVES}, "identical"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        steerx.fit(model, tiny_tokenizer(), **{"positives": POSITIVES, "negatives": NEGATIVES, **options})
