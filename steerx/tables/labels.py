"""Which labels of a file count as positive and as negative."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence

from steerx.tables.text import listing, name_key

_RARE = 4  # a label this many times rarer than the positive one may be a slip for it
_NO_LABEL = re.compile(r"n/a|nan|null|#n/a|#[a-z/0]+[!?]")  # how tables write a missing value or an error


def choose_labels(
    source: str, counts: Counter[str], positive: str | None, negatives: Sequence[str]
) -> dict[str, int]:
    """The labels to use with their counts, the positive one first."""
    present = listing(f"{label[:30]!r} ({count})" for label, count in counts.most_common())
    if positive is None:
        raise ValueError(f"{source}: say which label to steer toward with --positive. There are {present}")
    for label in positive, *negatives:
        if name_key(label) not in counts:
            raise ValueError(f"{source}: no text has the label {label!r}. There are {present}")
    toward = name_key(positive)
    against = {*map(name_key, negatives)} or _other_labels(source, counts, toward)
    if toward in against:
        raise ValueError(f"the label {positive!r} cannot be both positive and negative")
    return {toward: counts[toward], **{label: n for label, n in counts.most_common() if label in against}}


def _other_labels(source: str, counts: Counter[str], positive: str) -> set[str]:
    others = [label for label in counts if label != positive]
    # "joy, love" is no negative for joy.
    unsure = dict.fromkeys(
        label
        for label in others
        if _NO_LABEL.fullmatch(label)
        or positive in (part.strip("[]'\" ") for part in re.split("[,;|/]", label))
    )
    if unsure:
        warnings.warn(f"{source}: skipped the rows labelled {listing(map(repr, unsure))}", stacklevel=2)
    others = [label for label in others if label not in unsure]
    rare = [label for label in others if counts[label] == 1 or counts[label] * _RARE <= counts[positive]]
    if slips := [label for label in rare if _one_slip_apart(label, positive)]:
        raise ValueError(
            f"{source}: the rare label {listing(map(repr, slips))} may be a slip for {positive!r}. "
            "Correct it, or name the negative labels with --negative"
        )
    if lone := [label for label in rare if counts[label] == 1]:
        message = "a label that occurs once may be a slip, but counts as negative unless --negative is given"
        warnings.warn(f"{source}: {message}: {listing(map(repr, lone))}", stacklevel=2)
    return {*others}


def _one_slip_apart(label: str, meant: str) -> bool:
    """By a letter that is missing, added, changed or moved. Other digits make another label."""

    def shortened(word: str) -> set[str]:
        return {word, *(word[:at] + word[at + 1 :] for at, char in enumerate(word) if not char.isdigit())}

    return len(meant) > 2 and abs(len(label) - len(meant)) < 2 and bool(shortened(label) & shortened(meant))
