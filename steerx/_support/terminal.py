"""Text for a terminal: tables, and users' text with its escape sequences made harmless."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

# Control characters other than tab and line feed, and those that reorder what follows them on the line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: object) -> str:
    r"""``text`` with each character that would command a terminal spelt out, as in ``\x1b``."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def table(
    rows: Iterable[Sequence[object]],
    header: Sequence[object] = (),
    *,
    numbers_from: int | None = None,
    wrap: int | Sequence[int | None] | None = None,
) -> str:
    """Aligned columns of harmless text. Format numbers first: a cell is shown as `str` gives it.

    The columns from ``numbers_from`` on are aligned to the right. ``wrap``, one width or one for each column,
    is for prose: it wraps the cells and draws rules between them.
    """
    names, *cells = ([harmless(cell).expandtabs(4) for cell in row] for row in (header, *rows))
    if not cells:
        return "  ".join(names)
    count = len(cells[0])
    left = count if numbers_from is None else numbers_from
    widths = [wrap] * count if isinstance(wrap, int) else wrap and list(wrap)
    return tabulate(
        cells,
        names,
        tablefmt="plain" if wrap is None else "grid",
        disable_numparse=True,
        colalign=["left"] * left + ["right"] * (count - left),
        maxcolwidths=widths,
        maxheadercolwidths=widths if names else None,
    )
