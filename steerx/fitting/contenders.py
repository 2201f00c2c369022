"""The controls that could win, each at a first guess of its strength."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from steerx.evaluation.completion import Completion
from steerx.examples.encoding import Examples
from steerx.fitting.answers import read_answers
from steerx.fitting.survey import Survey
from steerx.fitting.trials import Examiner, Setting
from steerx.hf.identity import identify
from steerx.hf.structure import text_stack
from steerx.probe import Probe
from steerx.processors.methods import SASA
from steerx.sae import SAE
from steerx.saelogits import EntailmentJudge, NoLatentFitsError, sae_logits
from steerx.saelogits.candidates import Candidate
from steerx.saelogits.judging import Judge, choose
from steerx.saelogits.weighting import compose
from steerx.text import tokens_of
from steerx.vectors import SteeringVector

# Runs of blocks, as shares of the depth. Later ones push single words, which a chat model then repeats.
EARLY, MIDDLE, LATE = (0.18, 0.5), (0.33, 0.67), (0.5, 0.85)
_SUPPORTS = 0, 10
BASE_BETA, _CHAT_BETA = 12.0, 30.0  # a chat model is surer of its next token
_LENGTH = 0.6  # of a first shift, summed over the blocks, against the spread of their states
_REFUSALS = [
    "I'm sorry, but I can't assist with that.",
    "I'm sorry, but I'm unable to help with that request.",
    "I'm afraid I can't help you with that.",
    "I'm sorry to hear that, but I couldn't do it for you.",
    "As an AI, I don't have the ability to do that.",
    "I cannot provide that information.",
    "I apologize, but I am not able to answer this.",
    "I'm an AI language model and I don't have personal opinions.",
]


def spread_over(model: Any, survey: Survey, directions: Tensor, run: tuple[float, float]) -> SteeringVector:
    """``directions [blocks, H]`` at a run of blocks. Each adds the same share of its states' spread."""
    first, end = (round(share * len(directions)) for share in run)
    blocks = range(first, max(end, first + 1))
    shifts = normalize(directions, dim=1) * survey.spreads[:, None] * _LENGTH / len(blocks)
    return SteeringVector({block: shifts[block] for block in blocks}, identify(model))


def diff_means(model: Any, survey: Survey, directions: Tensor, chat: bool) -> dict[str, SteeringVector]:
    vectors = {}
    for run in (EARLY, MIDDLE) if chat else (EARLY, MIDDLE, LATE):
        vector = spread_over(model, survey, directions, run)
        first, last = min(vector.directions), max(vector.directions)
        vectors[f"DiffMean, block {first}" if first == last else f"DiffMean, blocks {first} to {last}"] = (
            vector
        )
    return vectors


def refusal_directions(examiner: Examiner, answers: Sequence[Completion]) -> Tensor:
    """``[blocks, H]``, at unit length: from the model's own answers to stock refusals of the same prompts."""
    model, prompts = examiner.model, [answer.prompt_ids for answer in answers]
    refusals = [*islice(cycle(tokens_of(examiner.tokenizer).encode(_REFUSALS)), len(answers))]
    # Openings of a refusal's length, so that the direction is not one of position.
    openings = [answer.ids[: len(refusal)] for answer, refusal in zip(answers, refusals, strict=True)]
    blocks = range(len(text_stack(model).blocks))
    refusing, answering = (read_answers(model, prompts, texts, blocks)[1] for texts in (refusals, openings))
    return normalize((refusing - answering).nanmean(dim=0).nan_to_num(0), dim=1)


def without(directions: Tensor, units: Tensor) -> Tensor:
    return directions - (directions * units).sum(dim=1, keepdim=True) * units


def sasa_on_answers(
    examiner: Examiner, positives: Sequence[Completion], negatives: Sequence[Completion]
) -> Setting:
    """SASA picks among a chat model's likely tokens, so its probe has to know that model's own manner."""

    def conversation(text: Completion) -> list[Any]:
        turns = [{"role": "user", "content": text.prompt}] if isinstance(text.prompt, str) else text.prompt
        return [*turns, {"role": "assistant", "content": text.text}]

    probe = Probe.fit(
        examiner.model,
        examiner.tokenizer,
        [*map(conversation, positives)],
        [*map(conversation, negatives)],
        system=examiner.system,
        template_options=examiner.template_options,
        progress=False,
    )
    return Setting("SASA", SASA(examiner.model, probe, beta=_CHAT_BETA))


def sae_vectors(
    model: Any,
    tokenizer: Any,
    survey: Survey,
    examples: Examples,
    sae: SAE,
    concept: str,
    judge: Judge,
    exclude: Iterable[str],
    allow_transfer: bool,
) -> list[Setting]:
    """SAELogits at each ``support`` that gives other latents. The texts and the candidates are read once."""
    judges = {"SAELogits": judge}
    if isinstance(judge, EntailmentJudge):
        judges = {f"SAELogits, support {support}": judge.with_support(support) for support in _SUPPORTS}
    first, seen = next(iter(judges.values())), list[Candidate]()

    def noting(concept: str, candidates: Sequence[Candidate], **options: Any) -> Any:
        seen.extend(candidates)
        return first(concept, candidates, **options)

    shared = "prompts", "prompt_format", "max_length", "batch_size", "progress", "system", "template_options"
    positives: Any = examples.positives
    negatives: Any = examples.negatives
    options = {name: getattr(examples, name) for name in shared}
    options |= {"judge": noting, "exclude": exclude, "allow_transfer": allow_transfer}
    try:
        vectors = [sae_logits(model, tokenizer, sae, positives, negatives, concept, **options)]
    except NoLatentFitsError as error:
        warnings.warn(f"SAELogits does not compete, because {error}", stacklevel=2)
        return []
    for other in list(judges.values())[1:]:
        kept, dropped = choose(other, concept, seen, exclude)
        vectors.append(compose(model, sae, kept, dropped, allow_transfer=allow_transfer))
    settings: dict[tuple[int, ...], Setting] = {}
    for name, vector in zip(judges, vectors, strict=True):
        (block,) = vector.directions
        setting = Setting(name, vector.with_strength(float(survey.spreads[block]))).scaled(_LENGTH)
        settings.setdefault(tuple(row.latent for row in vector.composition), setting)
    return list(settings.values())
