"""One label of any classifier, reward model or function of texts."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Pipeline

from steerx._support.arguments import check_choice
from steerx.hf.loading import load_tokenizer
from steerx.scorers.classifiers import causal_head, load_classifier
from steerx.scorers.prefix_scorer import PrefixScorer
from steerx.scorers.readout import Readout, Returns, label_column
from steerx.scorers.text_model import TextModel

POSITIVE = "POSITIVE"


class Scorer:
    """Called on texts, it gives the label's probabilities, or a function's own scores.

    A model without a trained head is refused. A label's name may be in any case. Each method reads the
    outputs by ``returns``:

    | returns           | default for                              | FUDGE adds  | RAD adds        |
    |-------------------|------------------------------------------|-------------|-----------------|
    | "logits"          | a model with several labels              | log softmax | softmax         |
    | "logit"           | one label, multi-label, or regression    | log sigmoid | sigmoid         |
    | "probability"     |                                          | its log     | itself          |
    | "log_probability" |                                          | itself      | its exp         |
    | "score"           | a function                               | itself      | itself, clamped |

    ARGS always adds the label's output itself. So give RAD ``returns="score"`` for a regression model whose
    outputs are already in [0, 1]. If a function's scores do not suit the method and ``returns`` is not given,
    that is an error. A probability of 0 counts as e^-100.

    Args:
        source: a hub id, a folder, ``(model, tokenizer)``, a pipeline, a `PrefixScorer`, or a function
            from a list of texts to as many numbers.
        label: a name or an index. Needed when the scorer has several; a lone one is also "POSITIVE".
        returns: what the outputs are: "logits" (of a softmax), "logit" (each its own), "probability",
            "log_probability" or "score" (used as it is). By default a model's config says, and a function
            gives scores.
        device: where to load a hub id or folder. A loaded model stays where it is.
    """

    def __init__(
        self,
        source: Any,
        label: str | int | None = None,
        *,
        returns: Returns | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.source = source
        self.model = _text_model(source, device)
        labels, usual = _outputs_of(self.model)
        if returns is not None:
            check_choice("returns", returns, Returns)
        if returns == "logits" and len(labels) == 1:
            raise ValueError("returns='logits' needs several labels; a single one is 'logit'")
        lone_positive = len(labels) == 1 and label == POSITIVE
        self.readout = Readout(
            label_column(None if lone_positive else label, labels), returns or usual, assumed=returns is None
        )
        self.labels = labels

    @property
    def label(self) -> str | int:
        """The name of the label that is read, or its index if another has the same name."""
        name = self.labels[self.readout.column]
        return name if self.labels.count(name) == 1 else self.readout.column

    @property
    def reads_chats(self) -> bool:
        """Whether it is given conversations, in its own chat template, unless told otherwise."""
        model = self.model
        return (
            model is not None and bool(model.tokenizer.chat_template) and not isinstance(model, PrefixScorer)
        )

    def __call__(self, texts: Sequence[str]) -> Tensor:
        if isinstance(texts, str):
            raise TypeError("texts must be a list of texts, got one str")
        read = self.readout.reward if self.readout.returns == "score" else self.readout.probability
        return read(self.outputs(texts)).cpu() if len(texts) else torch.zeros(0, device="cpu")

    def outputs(self, texts: Sequence[str]) -> Tensor:
        """``[N, C]``, as the source gives them."""
        return _call(self.source, texts) if self.model is None else self.model.read_texts(texts)


def _text_model(source: Any, device: torch.device | None) -> TextModel | None:
    if isinstance(source, TextModel):
        return source
    if isinstance(source, str | os.PathLike):
        model, tokenizer = load_classifier(source, device)
    elif isinstance(source, Pipeline):
        model, tokenizer = source.model, source.tokenizer
    elif isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[0], nn.Module):
        model, tokenizer = source
    elif isinstance(source, nn.Module) and hasattr(source, "config"):
        if not source.name_or_path:
            raise ValueError("a scorer that was not loaded by name needs its tokenizer: (model, tokenizer)")
        model, tokenizer = source, load_tokenizer(str(source.name_or_path))
    elif callable(source):
        return None
    else:
        raise TypeError(
            "a scorer is a hub id, a folder, (model, tokenizer) or a function of texts; "
            f"got {type(source).__name__}"
        )
    if not hasattr(model, "config") or model.can_generate():
        raise TypeError(f"a scorer's model must be a sequence classifier, got {type(model).__name__}")
    return TextModel(model, tokenizer, causal_head(model))


def _outputs_of(model: TextModel | None) -> tuple[list[str], Returns]:
    """The labels, and what the outputs are unless the caller says otherwise."""
    if model is None or isinstance(model, PrefixScorer):
        return [POSITIVE], "score" if model is None else "logit"
    config = model.model.config
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    independent = len(labels) == 1 or config.problem_type in ("multi_label_classification", "regression")
    return labels, "logit" if independent else "logits"


def _call(function: Callable[[list[str]], Any], texts: Sequence[str]) -> Tensor:
    result = function(list(texts))
    try:
        scores = torch.as_tensor(result, dtype=torch.float32, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the scorer function must return numbers, got {result!r:.80}") from error
    if scores.shape not in ((len(texts),), (len(texts), 1)):
        raise ValueError(f"the scorer function returned shape {list(scores.shape)} for {len(texts)} texts")
    return scores.reshape(-1, 1)
