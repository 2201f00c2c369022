"""SAELogits (Luka Gerlach): from examples and a concept's name to a steering vector."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from steerx._support import ranks
from steerx._support.arguments import check_count, checked_number
from steerx.hf.parallel import model_group
from steerx.hf.structure import text_stack
from steerx.sae import SAE
from steerx.saelogits.candidates import Candidate, describe
from steerx.saelogits.causal import output_scores
from steerx.saelogits.checks import steered_block
from steerx.saelogits.extraction import sae_pass
from steerx.saelogits.judges import EndpointJudge, EntailmentJudge
from steerx.saelogits.judging import Judge, choose, judge_options, no_latent_fits
from steerx.saelogits.ranking import DEFAULT_RANKING, Ranking, rank, resolve_ranking
from steerx.saelogits.statistics import read_statistics
from steerx.saelogits.weighting import compose
from steerx.vectors import Dropped, SteeringVector
from steerx.vectors.fitting import usual_strength


def sae_logits(
    model: Any,
    tokenizer: Any,
    sae: SAE,
    positives: Iterable[str],
    negatives: Iterable[str],
    concept: str,
    *,
    judge: Judge | None = None,
    exclude: Iterable[str] = (),
    ranking: Ranking = DEFAULT_RANKING,
    top: int = 50,
    min_output_score: float | None = None,
    allow_transfer: bool = False,
    group: Any = None,
    **reading: Any,
) -> SteeringVector:
    """A unit vector made of the latents that fire on ``positives`` and promote the words of ``concept``.

    Its ``composition`` lists them, and ``dropped`` the other candidates with the reasons. Raises
    `NoLatentFitsError`, which shows the nearest, if no latent fits.

    The stages are functions in `steerx.saelogits`: `extract`, `latent_statistics`, `rank`, `describe`,
    `choose` and `compose`. With them, one pass over the texts can serve many rankings and judges.

    Args:
        concept: A word or a short phrase, such as "joy".
        judge: By default an `EntailmentJudge`, a small local model. Or a `ChatJudge`, an `EndpointJudge`,
            or a function from the concept and the candidates to the ids to keep, best first.
        exclude: Topics whose latents the judge is to drop.
        ranking: "power", "additive", "frequency", "magnitude", a `Power`, or a list of those.
        top: How many latents each ranking hands on.
        min_output_score: Drop, before the judge, the latents whose `output_scores` are below this.
        allow_transfer: Accept an SAE that was made for another model of the same width.
        group: Ranks that share the texts, as for `Probe.fit`. Only the first loads and asks the judge.
        reading: ``positions`` ("all" or "last"), ``prompts``, ``system``, ``template_options``,
            ``prompt_format``, ``max_examples``, ``max_length``, ``batch_size`` and ``progress``, as
            for `extract`.
    """
    # Everything is checked before the long pass over the texts.
    steered_block(model, sae, allow_transfer)
    scores = resolve_ranking(ranking)
    check_count("top", top, 1)
    if min_output_score is not None and not 0 <= checked_number("min_output_score", min_output_score) <= 1:
        raise ValueError(f"min_output_score must be from 0 to 1, got {min_output_score}")
    texts = sae_pass(
        model, tokenizer, sae, positives, negatives, group, allow_transfer=allow_transfer, **reading
    )
    judge = EntailmentJudge(device=text_stack(model).device) if judge is None else judge
    options = judge_options(judge, concept, exclude)
    if isinstance(judge, EntailmentJudge):
        ranks.on_first(judge.load, group)
    if isinstance(judge, EndpointJudge):
        ranks.on_first(judge.check, group)

    statistics = read_statistics(sae, texts, group)
    ranked = rank(statistics, scores, top=top)
    candidates = describe(model, tokenizer, sae, statistics, ranked, allow_transfer=allow_transfer)
    reasons = {row.latent: "it promotes no token" for row in candidates if row.top_logit <= 0}
    if min_output_score is not None:
        causal = output_scores(model, tokenizer, sae, ranked, allow_transfer=allow_transfer)
        for latent in sorted(causal, key=lambda latent: -causal[latent]):
            if causal[latent] < min_output_score:
                reasons[latent] = f"its output score {causal[latent]:.2g} is below {min_output_score:g}"
    candidates, filtered = _split(candidates, reasons)
    if not candidates:
        raise no_latent_fits(concept, filtered)
    kept, dropped = ranks.on_first(lambda: choose(judge, concept, candidates, **options), group)
    # Ranks that hold parts of one model all ask, since the judge may run on it, but must not disagree.
    kept, dropped = ranks.broadcast((kept, dropped), model_group(model))
    vector = compose(model, sae, kept, dropped + filtered, allow_transfer=allow_transfer)
    return vector.with_strength(usual_strength(tokenizer, torch.tensor([statistics.spread], device="cpu")))


def _split(candidates: list[Candidate], reasons: Mapping[int, str]) -> tuple[list[Candidate], list[Dropped]]:
    rest = {candidate.latent: candidate for candidate in candidates}
    dropped = [rest.pop(latent).dropped(reason) for latent, reason in reasons.items()]
    return list(rest.values()), dropped
