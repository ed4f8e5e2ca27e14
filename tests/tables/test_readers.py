"""Parsing workbooks, Parquet, data frames, PDFs and web pages."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from langchain_hivemem.documents import workbooks
from langchain_hivemem.tables import readers
from langchain_hivemem.tables.formats import (
    HTML,
    PARQUET,
    PDF,
    WORKBOOKS,
    detect_file_type,
    detect_text_type,
    frame_as_csv,
    frame_as_parquet,
    is_frame,
)
from langchain_hivemem.tables.schema import Outline, TableError
from tests.tables.files import ods, pdf, xls, xlsx
from tests.tables.reading import parse, parse_file, read

SALES = [
    ["Sales, first quarter"],
    [],
    [None, "town", "amount", "day", "zip"],
    [None, "Köln", 0.1 + 0.2, date(2024, 3, 4), "01234"],
    [None, "Ulm", 1200, date(2024, 4, 3), "89073"],
    [None, "Total", 1200.3],
]


@pytest.mark.parametrize("save", [xlsx, xls, ods])
def test_a_workbook_keeps_its_dates_and_drops_its_title_and_total(save):
    data = save({"Sales": SALES, "Empty": [], "Cost centres": [["k", "n"], ["a", 1.234]]})

    parsed, (sales, costs) = parse_file(data)

    assert WORKBOOKS[detect_file_type(data)] == save.__name__
    assert sales == {
        "town": ("VARCHAR", ["Köln", "Ulm"]),
        "amount": ("DECIMAL(38,4)", ["0.3", "1200"]),
        "day": ("DATE", ["2024-03-04", "2024-04-03"]),
        "zip": ("VARCHAR", ["01234", "89073"]),
    }
    assert costs["n"] == ("DECIMAL(38,4)", ["1.234"])
    first, second = parsed.outline.tables
    assert (first.name, first.label, second.name) == ("data", "Sales", '"Cost centres"')
    assert "Line 6 ('Total')" in first.doubts()[-1]
    assert "Köln" in parsed.text
    assert Outline.from_bytes(parsed.outline.to_bytes()) == parsed.outline


def test_a_numeric_cell_is_not_misread_next_to_text_with_decimal_commas():
    _, [table] = parse_file(xlsx({"S": [["typed", "real"], ["2,50", 1.234], ["1,5", 5.678]]}))

    assert (table["typed"][1], table["real"][1]) == (["2.5", "1.5"], ["1.234", "5.678"])


def test_a_merged_label_fills_its_rows_and_a_merged_amount_counts_once():
    def merge(book):
        for cells in ("B3:B4", "D3:D4"):
            book["S"].merge_cells(cells)

    rows = [[], [None, "region", "n", "fee"], [None, "north", 1, 50], [None, None, 2, None]]
    _, [table] = parse_file(xlsx({"S": rows}, merge))

    assert (table["region"][1], table["fee"][1]) == (["north", "north"], ["50", None])


def test_hidden_and_prose_sheets_are_not_first_and_reserved_names_are_replaced():
    table = [["at", "took"], [datetime(2024, 1, 2, 3, 4), timedelta(hours=26)]]
    about = [["These figures were gathered over many years."]]
    sheets = {"old": table, "Read me": about, "lines": table, "Data": table}

    parsed, tables = parse_file(
        xlsx(sheets, lambda book: setattr(book["old"], "sheet_state", "hidden"))
    )

    names = [(table.name, table.label) for table in parsed.outline.tables]
    assert names == [("data", "lines_2"), ("data_2", "Data"), ("old", "old")]
    assert "'Read me' is left out" in parsed.outline.notes[0]
    assert tables[0]["at"] == ("TIMESTAMP", ["2024-01-02T03:04:00"])
    assert tables[0]["took"] == ("VARCHAR", ["26:00:00"])


def test_formulas_that_were_never_computed_raise_a_doubt():
    parsed, _ = parse_file(xlsx({"S": [["n", "twice"], [1, "=A2*2"], [2, 4]]}))

    assert "never computed" in parsed.outline.tables[0].doubts()[0]


FRAME = {"zip": ["01234", "10115"], "price": [Decimal("1.50"), None], "tags": [[1], [2, 3]]}


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_a_frame_keeps_its_column_types(make):
    frame = make(FRAME)
    data = frame_as_parquet(frame)

    columns, _ = read(data, detect_file_type(data))

    assert is_frame(frame)
    assert not is_frame(FRAME)
    assert frame_as_csv(frame).startswith("zip,price,tags\n01234,1.50,[1]\n")
    assert columns["zip"] == ("VARCHAR", ["01234", "10115"])
    assert columns["price"][0].startswith("DECIMAL")
    assert columns["tags"] == ("BIGINT[]", [[1], [2, 3]])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_duration_has_its_unit_in_its_name(make):
    columns, _ = read(frame_as_parquet(make({"took": [timedelta(seconds=1.5)]})), PARQUET)

    assert columns == {"took_seconds": ("DOUBLE", ["1.5"])}


def test_a_pandas_index_with_labels_becomes_columns():
    frame = pd.DataFrame({"k": ["a", "a"], "n": [1, 2]}).groupby("k").agg({"n": ["sum", "max"]})

    assert list(read(frame_as_parquet(frame), PARQUET)[0]) == ["k", "n sum", "n max"]
    assert list(read(frame_as_parquet(pd.Series([1], name="n")), PARQUET)[0]) == ["n"]
    assert frame_as_csv(pd.Series({2023: 5, 2024: 7}, name="n")) == ",n\n2023,5\n2024,7\n"


def test_a_pdf_has_page_numbers_and_lists_its_blank_pages():
    parsed, _ = parse(pdf("Revenue rose.", "", "Costs fell."), PDF)

    assert parsed.text.startswith("[Page 1]\nRevenue rose.")
    assert parsed.outline.page_at(parsed.text.index("Costs")) == 3
    assert parsed.outline.title == "Annual report"
    assert parsed.outline.notes == ["Pages with no text, which may be scans: 2."]


PAGE = """<!doctype html><html><head><title>Towns &amp; trade</title><style>p {color: red}</style>
<script>track()</script></head><body><form><h1>Trade</h1><p>It <b>grew</b>.</p></form>
<img src="data:image/png;base64,AAAA" alt="A chart">
<table><tr><th rowspan=2>Region</th><th colspan=2>Sales</th></tr><tr><th>2023</th><th>2024</th></tr>
<tr><td rowspan=2><a href="/n">North|East</a></td><td><b>1,200.5</b><sup>[1]</sup></td><td>3</td>
</tr><tr><td>7</td><td>10<sup>2</sup></td></tr><tr><th>Total</th><td>1,207.5</td><td>103</td></tr>
</table><table><tr><td>k</td><td>n</td></tr><tr><td>a_b*</td><td>-1</td></tr></table></body></html>"""


def test_html_becomes_markdown_and_its_tables_are_typed():
    parsed, (first, second) = parse(PAGE, detect_text_type(PAGE))

    assert parsed.outline.title == "Towns & trade"
    assert parsed.text.startswith("# Trade\n\nIt **grew**.")
    assert not any(word in parsed.text for word in ("color", "track", "base64"))
    assert first == {
        "Region": ("VARCHAR", ["North|East", "North|East"]),
        "Sales 2023": ("DECIMAL(38,4)", ["1200.5", "7"]),
        "Sales 2024": ("VARCHAR", ["3", "10^2^"]),
    }
    assert second == {"k": ("VARCHAR", ["a_b*"]), "n": ("BIGINT", ["-1"])}
    assert [table.name for table in parsed.outline.tables] == ["data", "data_2"]
    assert detect_text_type("<table><tr><td>1</td></tr></table>") == HTML


@pytest.mark.parametrize(
    ("page", "note"),
    [("<script>draw()</script>", "no text"), ("<div>" * 5000 + "a", "too deeply")],
    ids=["scripts", "nesting"],
)
def test_a_page_with_missing_text_gets_a_note(page, note):
    assert note in parse(page, HTML)[0].outline.notes[0]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pdf("", ""), "a scan"),
        (lambda: xlsx({"S": SALES}, lambda book: book["S"].cell(10**6, 999, 1)), "expands to"),
        (lambda: pdf("Secret", password="key"), "locked with a password"),
        (lambda: pdf("Revenue")[:300], "damaged"),
        (lambda: xlsx({"S": SALES})[:3000], "damaged"),
        (lambda: xls({"S": SALES})[:-600], "damaged"),
        (lambda: frame_as_parquet(pa.table(FRAME))[:-20], "damaged"),
    ],
)
def test_the_error_for_an_unreadable_file_gives_the_cause(make, cause):
    data = make()
    with pytest.raises(TableError, match=cause) as raised:
        parse(data, detect_file_type(data) or (PDF if b"%PDF" in data else next(iter(WORKBOOKS))))
    assert cause in raised.value.safe_message


@pytest.mark.parametrize(
    ("module", "limit"),
    [(workbooks, "_MAX_UNZIPPED_BYTES"), (workbooks, "MAX_CELLS"), (readers, "_MAX_PARQUET_CELLS")],
)
def test_a_file_that_expands_past_a_limit_is_refused(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 5)
    data = xlsx({"S": SALES}) if module is workbooks else frame_as_parquet(pa.table(FRAME))

    with pytest.raises(TableError, match="expands to more than 5 "):
        parse_file(data)
