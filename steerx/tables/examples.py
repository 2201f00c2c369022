"""Two classes of texts, from labelled rows, from pairs or from two text files."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steerx.tables.rows import TABLE_SUFFIXES, Layout, Table, read_table
from steerx.tables.text import cell_text, listing, name_key, read_lines

_COLUMN_ADVICE = (
    "Add a header, or name the columns: --text-column and --label-column, or for pairs --positive and "
    "--negative"
)
_FLAG = re.compile(r"[01](\.0+)?|true|false", re.IGNORECASE)
_RARE = 4  # a label this many times rarer than the positive one may be a slip for it
_NO_LABEL = re.compile(r"n/a|nan|null|#n/a|#[a-z/0]+[!?]")  # how tables write a missing value or an error


@dataclass(frozen=True)
class Contrast:
    positives: list[str]
    negatives: list[str]
    paired: bool = False  # the classes' texts belong together by their places
    prompts: list[str] | None = None  # one for each pair
    labels: dict[str, int] = field(default_factory=dict)  # the texts of each label used, the positive first

    def whole(self, texts: list[str]) -> list[str]:
        """One class's texts after their prompts. "Yes" to one question is not "Yes" to another."""
        return [*map("\n".join, zip(self.prompts, texts, strict=True))] if self.prompts else texts


def read_examples(
    paths: Sequence[Path],
    positive: str | None = None,
    negatives: Sequence[str] = (),
    *,
    text_column: str = "text",
    label_column: str = "label",
    prompt_column: str | None = None,
    encoding: str | None = None,
) -> Contrast:
    """Read one table, or two text files with a text on each line.

    ``positive`` and ``negatives`` name labels, a pair's columns, or text files without their extensions.
    By default every other label is negative, and the first of two files is positive.
    """
    if len(paths) > 1:
        found = _from_text_files(paths, positive, negatives, encoding)
    else:
        labelled = name_key(text_column), name_key(label_column)
        paired = _pair_columns(positive, negatives)
        if labelled[0] == labelled[1]:
            raise ValueError(f"the texts and the labels cannot both be in the column {text_column!r}")
        layouts: list[Layout] = [labelled, paired] if positive else [paired, labelled]
        prompt = name_key(prompt_column or "prompt")
        table = read_table(paths[0], layouts, (prompt,), advice=_COLUMN_ADVICE, encoding=encoding)
        if table.layout == labelled:
            rows = [(text, name_key(label)) for text, label in _complete_rows(paths[0], table, labelled)]
            found = _by_label(str(paths[0]), rows, positive, negatives)
        else:
            if len(negatives) > 1:
                raise ValueError(f"{paths[0]} holds pairs, so --negative names one column")
            found = _from_pairs(paths[0], table, prompt)
    source = " and ".join(map(str, paths))
    if prompt_column and not found.prompts:
        raise ValueError(f"{source} has no pairs with prompts in a column {prompt_column!r}")
    for name, texts in ("positive", found.positives), ("negative", found.negatives):
        if len(texts) < 2:
            raise ValueError(f"{source}: a fit needs at least 2 {name} texts, and there are {len(texts)}")
        if not found.prompts and all(map(_FLAG.fullmatch, texts)):  # a column for each label, not pairs
            raise ValueError(
                f"{source}: the {name} texts are only {listing(sorted({*texts}))}. {_COLUMN_ADVICE}"
            )
    if sorted(found.whole(found.positives)) == sorted(found.whole(found.negatives)):
        raise ValueError(f"{source}: the positive and the negative texts are the same")
    return found


def _pair_columns(positive: str | None, negatives: Sequence[str]) -> Layout:
    toward, against = name_key(positive or ""), name_key(negatives[0] if negatives else "")
    usual = (
        ("negative", "positive")
        if toward == "negative" or against == "positive"
        else ("positive", "negative")
    )
    return toward or usual[0], against or usual[1]


def _from_text_files(
    paths: Sequence[Path], positive: str | None, negatives: Sequence[str], encoding: str | None
) -> Contrast:
    if len(paths) > 2 or any(path.suffix.lower() in TABLE_SUFFIXES for path in paths):
        raise ValueError("--data takes one table, or two plain text files: the positives, then the negatives")
    labels = [name_key(path.stem) for path in paths]
    if labels[0] == labels[1]:
        labels = ["positive", "negative"]
    if not (positive or negatives) and "neg" in labels[0] and "pos" in labels[1]:  # as *.txt sorts them
        raise ValueError(
            f"the first file is the positive one, but it is {paths[0]}. Swap the two, or say which to steer "
            f"toward: --positive {paths[1].stem}"
        )
    named = zip(paths, labels, strict=True)
    rows = [(text, label) for path, label in named for text in read_lines(path, encoding)]
    first = labels[labels[0] in map(name_key, negatives)]
    return _by_label(" and ".join(map(str, paths)), rows, positive or first, negatives)


def _from_pairs(path: Path, table: Table, prompt: str) -> Contrast:
    prompted = any(row.get(prompt) for _, row in table.rows)
    rows = _complete_rows(path, table, table.layout + (prompt,) * prompted)
    positives, negatives, *prompts = map(list, zip(*rows, strict=True))
    labels = dict.fromkeys(table.layout, len(rows))
    return Contrast(positives, negatives, True, prompts[0] if prompted else None, labels)


def _complete_rows(path: Path, table: Table, columns: Layout) -> list[list[str]]:
    """The rows that fill all of ``columns``. One without a label must not pass for a negative."""
    rows, gaps = [], []
    for line, row in table.rows:
        cells = [cell_text(row.get(name), f"{path}, line {line}").strip() for name in columns]
        if all(cells):
            rows.append(cells)
        else:
            gaps.append(f"line {line} has no {columns[cells.index('')]}")
    if not rows:
        raise ValueError(f"{path} has no complete row: {gaps[0]}")
    if gaps:
        warnings.warn(f"{path}: skipped {len(gaps)} of {len(table.rows)} rows: {listing(gaps)}", stacklevel=2)
    return rows


def _by_label(
    source: str, rows: list[tuple[str, str]], positive: str | None, negatives: Sequence[str]
) -> Contrast:
    counts = Counter(label for _, label in rows)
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
    return Contrast(
        [text for text, label in rows if label == toward],
        [text for text, label in rows if label in against],
        labels={
            toward: counts[toward],
            **{label: n for label, n in counts.most_common() if label in against},
        },
    )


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
