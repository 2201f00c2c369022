import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import steerx
from steerx.evaluation import Completion
from tests.helpers import oracle
from tests.helpers.models import EOS, WIDTH, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def completion(text, prompt="Hi", tokenizer=TOKENIZER):
    return Completion(prompt, text, tuple(tokenizer.encode(prompt)), tuple(tokenizer.encode(text)))


def by_id(**settings):
    return steerx.ValueGuidance(lambda step: step.candidate_ids / 100, **settings)


@torch.no_grad()
def scores_after(model, ids):
    return model(torch.tensor([ids])).logits[0, -1]


def generate(model, processors, prompts=("a", "a longer one"), **options):
    inputs = TOKENIZER(list(prompts), padding=True, return_tensors="pt")
    return model.generate(**inputs, logits_processor=processors, **{"max_new_tokens": 6, **options})


@pytest.mark.parametrize("loop", [None, steerx.decode])
def test_a_trace_of_a_padded_batch_matches_each_row_alone(llama, probe, loop):
    trace = []
    output = generate(llama, [steerx.SASA(llama, probe, trace=trace)], custom_generate=loop)
    for row, prompt in enumerate(["a", "a longer one"]):
        table, ids = steerx.trace_table(trace, TOKENIZER, output, row), TOKENIZER.encode(prompt)
        assert (table.prompt, [token.id for token in table.tokens]) == (prompt, output[row, -6:].tolist())
        for token in table.tokens:
            scores = scores_after(llama, ids)
            after = oracle.sasa(llama, probe)(torch.tensor(ids), scores).softmax(0)[token.id]
            ids.append(token.id)
            margin = oracle.states(llama, torch.tensor([ids]), probe.site)[0] @ probe.weight + probe.bias
            expected = [float(each) for each in (scores.softmax(0)[token.id], margin, after)]
            assert [token.before, *token.values, token.after] == pytest.approx(expected, rel=1e-3)


def test_a_token_that_was_no_candidate_has_only_its_ratio(llama):
    torch.manual_seed(0)
    control = by_id(top_k=3, mask_non_candidates=False, trace=[])
    output = generate(llama, [control], ["Hi"], do_sample=True, return_dict_in_generate=True)
    table = steerx.trace_table(control.trace, TOKENIZER, output)
    ids = output.sequences[0].tolist()
    again = steerx.explain(llama, TOKENIZER, control, Completion("Hi", "", tuple(ids[:2]), tuple(ids[2:])))
    assert len(control.trace) == 6
    assert any(token.before is token.after is token.values[0] is None for token in table.tokens)
    assert [t.values for t in table.tokens] == [t.values for t in again.tokens]
    assert [t.ratio for t in table.tokens] == pytest.approx(
        [t.after / t.before for t in again.tokens], rel=1e-3
    )


@pytest.mark.parametrize("loop", [None, steerx.decode])
def test_a_row_that_ended_early_stops_at_its_eos(llama, loop):
    def end_first_row(input_ids, scores):
        scores[:, EOS] = -torch.inf
        scores[0, EOS] = 99 if input_ids.shape[1] == 14 else -torch.inf
        return scores

    control = by_id(trace=[])
    output = generate(llama, [end_first_row, control], custom_generate=loop)
    short, whole = (steerx.trace_table(control.trace, TOKENIZER, output, row) for row in range(2))
    assert (len(short.tokens), short.tokens[-1].text, len(whole.tokens)) == (3, "<eos>", 6)


def test_a_trace_that_is_not_of_these_sequences_is_refused(llama):
    control = by_id(trace=[])
    output = generate(llama, [control])
    for trace, sequences, row, message in [
        ([], output, 0, "empty"),
        (control.trace * 2, output, 0, "more than one generation"),
        (control.trace, output[:, -6:], 0, "with the prompts"),
        (control.trace, output, 2, "row must be below 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            steerx.trace_table(trace, TOKENIZER, sequences, row)
    with pytest.raises(TypeError, match="trace must be"):
        steerx.trace_table(control, TOKENIZER, output)
    for options in (
        {},
        {"num_return_sequences": 2},
        {"num_return_sequences": 2, "repetition_penalty": 3.0, "suppress_tokens": [*range(99)]},
        {"num_return_sequences": 2, "return_dict_in_generate": True},
    ):
        control.trace.clear()
        output = generate(llama, [control], num_beams=2, **options)
        with pytest.raises(ValueError, match="Beams"):
            steerx.trace_table(control.trace, TOKENIZER, output)
    control.trace.clear()
    output = generate(llama, [control], do_sample=True, num_return_sequences=2, min_new_tokens=6)
    assert len(steerx.trace_table(control.trace, TOKENIZER, output, 1).tokens) == 6


def test_a_vector_and_two_processors_are_explained_together(llama):
    vector = steerx.SteeringVector({0: torch.linspace(-1, 1, WIDTH)}, strength=2.0)
    controls = [
        by_id(top_k=300, beta=0.5),
        vector,
        steerx.ValueGuidance(lambda s: s.candidate_ids % 2, top_k=300),
    ]
    text, ids = steerx.explain(llama, TOKENIZER, controls, completion("there")), TOKENIZER.encode("Hi")
    for token in text.tokens:
        before = scores_after(llama, ids).softmax(0)[token.id]
        with llama.model.layers[0].register_forward_hook(lambda *call: call[-1] + 2 * vector.directions[0]):
            scores = scores_after(llama, ids)
        every = torch.arange(len(scores))
        after = (scores + every / 200 + every % 2).softmax(0)[token.id]
        expected = [float(before), token.id / 100, token.id % 2, float(after)]
        assert [token.before, *token.values, token.after] == pytest.approx(expected, rel=1e-3)
        ids.append(token.id)
    assert str(text).split()[:7] == ["token", "before", "value", "1", "value", "2", "after"]
    assert steerx.explain(llama, TOKENIZER, vector, completion("a")).header == ["token", "before", "after"]


def test_a_text_written_under_a_penalty_has_no_impossible_token(llama):
    llama.generation_config.repetition_penalty = 5.0
    control, prompt = by_id(top_k=1), "".join(map(chr, range(32, 127)))
    (written,) = steerx.complete(llama, TOKENIZER, [prompt], control, chat=False, max_new_tokens=8)
    assert {token.after for token in steerx.explain(llama, TOKENIZER, control, written).tokens} == {1}
    without = steerx.explain(llama, TOKENIZER, control, written, repetition_penalty=1)
    assert {token.after for token in without.tokens} == {0, 1}


def test_the_table_shows_control_characters_and_the_parts_of_a_character(llama):
    text = steerx.explain(llama, TOKENIZER, None, completion(" 語\n\x1b"))
    lines = str(text).splitlines()
    names = ["token", "' '", "'語' 1/3", "'語' 2/3", "'語' 3/3", r"'\n'", r"'\x1b'"]
    assert [line.rsplit(maxsplit=2)[0] for line in lines] == names
    assert len({len(line.replace("語", "..")) for line in lines}) == 1
    assert text.text == " 語\n\x1b" and {token.ratio for token in text.tokens} == {1}


def test_a_text_that_ends_inside_a_character_keeps_all_its_tokens(llama):
    cut = Completion("Hi", "", (1, 2), tuple(TOKENIZER.encode("a語")[:-1]))
    assert [token.text for token in steerx.explain(llama, TOKENIZER, None, cut).tokens] == ["a", "", "\ufffd"]


def test_words_keep_the_spaces_that_their_tokenizer_drops_at_a_start(llama):
    core = Tokenizer(models.WordLevel({"▁it": 0, "▁rains": 1, "▁here": 2}))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words = PreTrainedTokenizerFast(tokenizer_object=core)
    text = steerx.explain(llama, words, None, completion("rains here", "it", words))
    assert [token.text for token in text.tokens] == [" rains", " here"]
