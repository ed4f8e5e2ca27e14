"""Finding the totals and remarks that follow a table's last row."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from langchain_hivemem.tables.dialects import Row
from langchain_hivemem.tables.errors import excerpt
from langchain_hivemem.tables.headers import Header, figures, labels
from langchain_hivemem.tables.readings import MISSING

RULE = "[:+]*[-=_]{3}[-=_:+]*"
# These two are for Python and for DuckDB. A last row with a label of the first kind is left out.
_TOTAL_WORDS = (
    "(?:grand |sub-?)?totals?|total g[eé]n[eé]ral|total geral|sum|(?:zwischen|gesamt)?summe"
    "|(?:ins)?gesamt|gesamtergebnis|totaal|totale|totalt|i alt|yhteensä|razem|ogółem|celkem"
    "|összesen|toplam|итого|всего|[合总總総小]?[计計]|합계|총계"
)
TOTAL = rf"(?i)\**(?:{_TOTAL_WORDS}):?\**"
MAYBE_TOTAL = (
    rf"{TOTAL}|(?:(?:grand |sub-?)?totals?\b.{{1,30}}|.{{1,30}} (?:sub-?)?total|sum of .{{1,30}}"
    "|all(?: [a-z]+)?|both sexes|overall|ensemble|summ?a|average|mean"
    "|(?:(?:opening|closing|ending) )?balance):?"
)
MAY_BE_TOTAL = "is counted as a row, but may be a total or a remark."
_LABELLED_REMARK = re.compile(
    r"(?:(?:foot)?notes?|(?:data )?sources?|remarks?|n\.?b\.?|quelle|hinweis|anmerkung(?:en)?"
    r"|fuente|fonte|notas?|remarque|bron|注|出典|资料来源) ?\d?[:：]",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(r"[#*†‡©]|[(\[]?\w[)\]] \S|\(?\d+ rows?\b")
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
        if not cells or (len(cells) == 1 and cells[0].startswith("___")):
            after_gap = True
        elif list(filter(None, cells)) == names or re.fullmatch(RULE, "".join(cells)):
            continue
        elif after_gap and figures(cells) and cells[1:] == header.names[1:] != []:
            held.append(row)  # The years above another table.
        elif _is_total(cells) or (width > 1 and _is_remark(cells, after_gap, held, last)):
            held.append(row)
        else:
            doubt = doubt or (f"{_quoted(held[0])} {MAY_BE_TOTAL}" if held else None)
            held, after_gap, last = [], False, row
            unlabelled += not cells[0]
    if last and _may_sum_up(last.cells, width, others_labelled=unlabelled == 1):
        doubt = doubt or f"{_quoted(last)} {MAY_BE_TOTAL}"
    if not held:
        return Footer(doubt=doubt)
    note = f"{_quoted(held[0])} starts totals or remarks, which are left out."
    return Footer(held[0].line, note, doubt)


def _is_total(cells: list[str]) -> bool:
    named = [cells[at] for at in sorted(labels(cells)) if not MISSING.fullmatch(cells[at])]
    is_first = named == [next(filter(None, cells))]
    return is_first and bool(re.fullmatch(TOTAL, named[0]) and figures(cells))


def _is_remark(cells: list[str], after_gap: bool, held: list[Row], last: Row | None) -> bool:
    """Say whether a row is a remark, given the rows held before it and the last one of data."""
    below_figures = last is not None and bool(figures(last.cells))
    if len(cells) > 1:
        # A remark with commas in it is split as a row is, and may hold a year.
        opened = any(_LABELLED_REMARK.match(row.cells[0]) for row in held)
        is_like_data = last is not None and figures(cells) == figures(last.cells)
        if _LABELLED_REMARK.match(cells[0]):
            return after_gap or not is_like_data
        if cells[0].endswith(":") and (after_gap or held):  # Such as "Closing balance:".
            return last is not None and not last.cells[0].endswith(":")
        # A footnote may start with its number.
        return opened and below_figures and figures(cells) <= {0} and not is_like_data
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
    return bare or len(last) == 1 < width or any(re.fullmatch(MAYBE_TOTAL, c) for c in last[:2])


def _quoted(row: Row) -> str:
    return f"Line {row.line:,} ({excerpt(next(filter(None, row.cells)))})"
