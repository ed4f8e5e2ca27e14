"""A worksheet or another table as rows of text cells, and what merged cells mean for it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal

UNIT = re.compile(
    "(?:US|AU|CA|NZ|HK|MX|NT|[ACRS])?\\$|[%¢-¥֏؋৲৳૱௹฿៛₠-⃀﷼﹩＄￠￡￥￦円元원]"
    r"|zł|Kč|Ft|lei|kr\.?|Rs\.?|Rp\.?|RM|руб\.?|грн|лв\.?|S?Fr\.|TL|KSh"
    "|USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN|CZK|HUF|ZAR|KRW|SGD|HKD"
    "|AED|ILS|TRY|RUB|UAH|THB|IDR|MYR|VND|TWD|PKR|NGN|KES|EGP|ARS|CLP"
)
"""A percent sign, or a currency's sign, abbreviation or code."""
PERCENT = "%"
NO_STYLES_REMARK = "Its cell formats cannot be read, so any currency or percent sign is missing."

_LABEL_OR_DATE = re.compile(r"[^\W\d]{2}|^\D+$|^\d{4}-\d\d-\d\d")
_NUMBER = r"[-+−(]?\d[\d.,'’\s]*\)?"
_NUMBER_WITH_UNIT = re.compile(rf"[-(]?(?:{UNIT.pattern})\s?{_NUMBER}|{_NUMBER}(?:{UNIT.pattern})")
_NUMBER_BUT_NOT_YEAR = re.compile(rf"(?!(?:19|20)\d\d$){_NUMBER}")
_AFFIX = re.compile(rf"(?:{UNIT.pattern}|[()]){{1,3}}")
_AMOUNT = re.compile(r"[-+−–—(]?[\d.,'’\s]*\)?|(?i:n[/.]?[am]\.?|nil)")


class FormattedCell(str):
    """A cell's text, with the parts of its format that affect what it means."""

    __slots__ = ("is_heading", "span", "unit")
    is_heading: bool
    """Whether the file marks the cell's row as the header."""
    span: int
    """The number of columns that the cell covers."""
    unit: str | None
    """The currency or unit that a number is shown with, or `PERCENT` for a percentage."""

    def __new__(
        cls, text: str, *, is_heading: bool = False, span: int = 1, unit: str | None = None
    ) -> "FormattedCell":
        cell = str.__new__(cls, text)
        cell.is_heading, cell.span, cell.unit = is_heading, span, unit
        return cell


@dataclass(frozen=True)
class Sheet:
    """A worksheet, or a table of a document. Only a worksheet has a name."""

    rows: list[list[str]]
    name: str | None = None
    title: str | None = None
    remark: str | None = None
    """A note that does not affect the values, such as that the sheet is hidden."""
    doubts: list[str] = field(default_factory=list)
    """The reasons why a query on this sheet may give a misleading answer."""
    is_hidden: bool = False


@dataclass(frozen=True)
class Merge:
    """A rectangle of merged cells, whose text is in its first cell."""

    rows: range
    columns: range


def unit_of(cell: str) -> str | None:
    return cell.unit if isinstance(cell, FormattedCell) else None


def with_unit(cell: str) -> str:
    """Return a cell with the unit that it is shown in, so that 0.075 becomes 7.5%."""
    if not isinstance(cell, FormattedCell) or not (unit := cell.unit):
        return cell
    if unit == PERCENT:
        return f"{(Decimal(cell) * 100).normalize():f}%"
    is_sign = len(unit) == 1 and not unit.isalpha()
    return unit + cell if is_sign else f"{cell} {unit}"


def apply_merges(rows: list[list[str]], merges: Iterable[Merge]) -> list[str]:
    """Fill in the merged cells of rows that have the same length, and return any doubts.

    A label is copied into each row that it covers. An amount is not, so that it is summed once.
    A plain number can be either, and is taken for a label only in the first column.
    """
    merges = [merge for merge in merges if rows[merge.rows.start][merge.columns.start]]
    tops: dict[range, int] = {}
    for merge in sorted(merges, key=lambda merge: (len(merge.columns), merge.rows.start)):
        if len(merge.columns) > 1:
            tops.setdefault(merge.columns, merge.rows.start)
    for columns, top in tops.items():
        # A column that has a heading of its own keeps its values.
        if not any(any(row[columns.start + 1 : columns.stop]) for row in rows[:top]):
            _join_split_amounts(rows[top:], columns)
    doubts: dict[str, str] = {}
    for merge in merges:
        top, left = merge.rows.start, merge.columns.start
        cell = rows[top][left]
        if cell and len(merge.columns) > 1:
            cell = FormattedCell(cell.strip(), span=len(merge.columns), unit=unit_of(cell))
        is_amount = unit_of(cell) or _NUMBER_WITH_UNIT.fullmatch(cell)
        is_label = not is_amount and (left == 0 or _LABEL_OR_DATE.search(cell))
        for row in rows[top : merge.rows.stop if is_label else top + 1]:
            row[left] = cell
        if len(merge.rows) > 1 and not is_amount and _NUMBER_BUT_NOT_YEAR.fullmatch(cell):
            outcome = "is repeated in each of them" if is_label else "is only in the first of them"
            doubts.setdefault(
                outcome, f"A number that is merged over rows, as on line {top + 1:,}, {outcome}."
            )
    return list(doubts.values())


def _join_split_amounts(rows: list[list[str]], columns: range) -> None:
    """Join the cells under one heading, if they are the parts of one amount, as `€` and `750` are.

    Financial reports give a currency sign and a closing bracket their own cells, to align digits.
    """
    start, stop = columns.start, columns.stop
    if all(row[stop : stop + 1] in ([], [""], [")"], ["%"], [")%"], ["%)"]) for row in rows):
        stop += 1
    joined, has_affix = [], False
    for row in rows:
        parts = [cell for cell in row[start:stop] if cell]
        if len(parts) > 1:
            values = [part for part in parts if not _AFFIX.fullmatch(part)]
            if len(values) != 1 or not _AMOUNT.fullmatch(values[0]):
                return
            has_affix = True
            parts = parts if any(map(str.isdigit, values[0])) else values
        joined.append(parts[0] if len(parts) == 1 else "".join(parts))
    used = [at for at in range(start, columns.stop) if any(row[at] for row in rows[1:])]
    if has_affix or len(used) == 1:
        for row, cell in zip(rows, joined, strict=True):
            row[start:stop] = [cell] + [""] * (len(row[start:stop]) - 1)
