"""Finding the totals and remarks that follow a table's last row."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from langchain_hivemem.tables.dialects import Row
from langchain_hivemem.tables.errors import excerpt
from langchain_hivemem.tables.headers import Header, figures, labels

RULE = "(?::?-{3,}:?)+"
TOTAL = (
    "(?i)(?:(?:grand |sub-?)?totals?|sum|summe|gesamt(?:summe)?|totaal|totale"
    "|итого|合计|合計|总计):?"
)
_MAYBE_TOTAL = re.compile(
    rf"{TOTAL}|(?:grand |sub-?)?total\b.{{1,30}}|.{{1,30}} total|(?:average|mean):?"
)
_LABELLED_REMARK = re.compile(
    r"(?:(?:foot)?notes?|(?:data )?sources?|remarks?|n\.?b\.?|quelle|hinweis|anmerkung(?:en)?"
    r"|fuente|fonte|notas?|remarque|bron|注|出典|资料来源) ?\d?[:：]",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(r"[#*†‡©]|[(\[]?\w[)\]] \S")
_SENTENCE = re.compile(r"(?:\S++\s++){4}\S|[a-z]\S*+ .*\.$")


@dataclass(frozen=True)
class Footer:
    line: int | None = None
    """Where it starts, if there is one."""
    note: str | None = None
    doubt: str | None = None
    """Of a row that is counted, but may not be data."""


def find_footer(rows: Iterable[Row], header: Header) -> Footer:
    """Find the footer among a table's last rows."""
    names = [name for name in header.names if name]
    width = len(names) or max(map(len, header.body), default=1)
    held: list[Row] = []  # Rows that are data only if more data follows them.
    last: Row | None = None
    doubt = None
    unlabelled = 0
    after_gap = False
    for row in rows:
        cells = row.cells
        if not cells:
            after_gap = True
        elif list(filter(None, cells)) == names or re.fullmatch(RULE, "".join(cells)):
            continue
        elif is_total(cells) or (width > 1 and _is_remark(cells, after_gap, held, last)):
            held.append(row)
        else:
            doubt = doubt or (doubt_of(_quoted(held[0])) if held else None)
            held, after_gap, last = [], False, row
            unlabelled += not cells[0]
    if last and _may_sum_up(last.cells, width, others_labelled=unlabelled == 1):
        doubt = doubt or doubt_of(_quoted(last))
    if not held:
        return Footer(doubt=doubt)
    note = f"{_quoted(held[0])} starts totals or remarks, which are left out."
    return Footer(held[0].line, note, doubt)


def is_total(cells: list[str]) -> bool:
    if not re.fullmatch(TOTAL, next(filter(None, cells))):
        return False
    return len(labels(cells)) == 1 and bool(figures(cells))


def doubt_of(row: str) -> str:
    return f"{row} is counted as a row, but may be a total or a remark."


def _is_remark(cells: list[str], after_gap: bool, held: list[Row], last: Row | None) -> bool:
    """Say whether a row is a remark, given the rows held before it and the last one of data."""
    below_figures = last is not None and bool(figures(last.cells))
    if len(cells) > 1:
        # A remark with commas in it is split as a row is, and may hold a year.
        opened = any(_LABELLED_REMARK.match(row.cells[0]) for row in held)
        is_like_data = last is not None and figures(cells) == figures(last.cells)
        is_labelled = bool(_LABELLED_REMARK.match(cells[0]))
        return (is_labelled and (after_gap or not is_like_data)) or (
            opened and below_figures and not figures(cells)
        )
    if figures(cells):
        return False
    if after_gap or held or cells[0].startswith("#") or _LABELLED_REMARK.match(cells[0]):
        return True
    return below_figures and any(
        kind.match(cells[0]) and last and not kind.match(last.cells[0])
        for kind in (_FOOTNOTE, _SENTENCE)
    )


def _may_sum_up(last: list[str], width: int, *, others_labelled: bool) -> bool:
    """Say whether the last row could be a remark, or a total with an odd label or with none."""
    bare = others_labelled and not last[0] and not labels(last)
    return bare or len(last) == 1 < width or any(map(_MAYBE_TOTAL.fullmatch, last[:2]))


def _quoted(row: Row) -> str:
    return f"Line {row.line:,} ({excerpt(next(filter(None, row.cells)))})"
