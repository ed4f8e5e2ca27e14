"""What the formats of a workbook's cells tell the model."""

import io
import re
import zipfile

import pytest
import xlwt
from odf import opendocument, style, table, text
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.comments import Comment
from openpyxl.styles import Font

from langchain_hivemem.documents import cell_styles
from langchain_hivemem.documents.cell_styles import format_unit
from tests.tables.files import xlsx, zipped
from tests.tables.reading import cells_of, parse_file

NAMES = ["k", "rate", "fee", "price"]
ROWS = [["a", 0.075, 1.234, 1200.5], ["b", 0.5, 20, 5000]]
FORMATS = [["General", "0.0%", "#,##0.00 [$€-407]", f] for f in ('"$"#,##0.00', "[$¥-411]#,##0")]


def formatted_xlsx():
    def apply_formats(book):
        for row, formats in zip(book["S"]["B3:E4"], FORMATS, strict=True):
            for cell, number_format in zip(row, formats, strict=True):
                cell.number_format = number_format

    return xlsx({"S": [[], *([None, *row] for row in [NAMES, *ROWS])]}, apply_formats)


def formatted_xls():
    book = xlwt.Workbook()
    sheet = book.add_sheet("S")
    for row, (values, formats) in enumerate(
        zip([NAMES, *ROWS], [["General"] * 4, *FORMATS], strict=True), 1
    ):
        for column, (value, number_format) in enumerate(zip(values, formats, strict=True), 1):
            sheet.write(row, column, value, xlwt.easyxf(num_format_str=number_format))
    book.save(file := io.BytesIO())
    return file.getvalue()


def ods_of(rows, styles=()):
    book = opendocument.OpenDocumentSpreadsheet()
    for automatic_style in styles:
        book.automaticstyles.addElement(automatic_style)
    book.spreadsheet.addElement(sheet := table.Table(name="S"))
    for cells in rows:
        sheet.addElement(row := table.TableRow())
        for cell in cells:
            row.addElement(cell)
    book.write(file := io.BytesIO())
    return file.getvalue()


def ods_cell(shown, valuetype="string", **attributes):
    cell = table.TableCell(valuetype=valuetype, **attributes)
    cell.addElement(text.P(text=shown))
    return cell


def formatted_ods():
    rows = [
        [
            ods_cell(label),
            ods_cell(f"{rate:.1%}", "percentage", value=rate),
            ods_cell(f"{fee:.2f} €", "currency", value=fee, currency="EUR"),
            ods_cell(f"{sign}{price:,.0f}", "float", value=price),
        ]
        for (label, rate, fee, price), sign in zip(ROWS, "$¥", strict=True)
    ]
    return ods_of([list(map(ods_cell, NAMES)), *rows])


@pytest.mark.parametrize("make", [formatted_xlsx, formatted_xls, formatted_ods])
def test_a_column_has_its_unit_and_mixed_currencies_cannot_be_summed(make):
    parsed, [columns] = parse_file(make())

    assert columns["rate"] == ("DECIMAL(38,4)", ["0.075", "0.5"])
    assert columns["fee"] == ("DECIMAL(38,4)", ["1.234", "20"])
    assert columns["price"] == ("VARCHAR", ["$1200.5", "¥5000"])
    [described] = parsed.outline.tables
    assert described.unit_notes() == [
        "rate is shown as a percentage, so 0.075 is 7.5%.",
        "fee is in €.",
    ]
    assert "mixes the units $ and ¥" in described.doubts()[0]
    assert "b,50%,€20,¥5000" in parsed.text


def test_a_unit_that_only_some_rows_have_is_noted_as_such():
    def apply_formats(book):
        book["S"]["B2"].number_format, book["S"]["B3"].number_format = '"$"0', "0%"

    parsed, _ = parse_file(xlsx({"S": [["k", "n"], ["sales", 9], ["margin", 0.2]]}, apply_formats))

    assert parsed.outline.tables[0].unit_notes() == [
        "n in some rows is in $, and in others is shown as a percentage, so 0.2 is 20%."
    ]


@pytest.mark.parametrize(
    ("number_format", "unit"),
    [
        ('_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$"),
        ("#,##0.00\\ [$zł-415];[Red]\\-#,##0.00", "zł"),
        ("[$XOF] #,##0", "XOF"),
        ("\\£#,##0", "£"),
        ('#,##0 "CHF"', "CHF"),
        ("$#,##0", "$"),
        ("[Blue]0.00%", "%"),
        ('0.0"%"', "percent"),
        ("#,##0.00_€", None),
        ("[$-409]0.00", None),
        ('#,##0,"k"', None),
        ("General", None),
        ('"$"#,##0.0,,"M"', "$"),
        ('$0.00"/h"', "$/h"),
        ('#,##0 "T€"', "T€"),
        ('0.0\\ "kg"', "kg"),
        ("0.00E+00", None),
        ("# ?/?", None),
        ("000\\-0000", None),
        ('yyyy"年"m"月"', None),
        ('"Yes";"Yes";"No"', None),
    ],
)
def test_the_unit_of_a_number_format(number_format, unit):
    assert format_unit(number_format) == unit


def struck_xlsx():
    def strike(book):
        book["S"]["B2"] = CellRichText([TextBlock(InlineFont(strike=True), "120"), " 100"])
        book["S"]["B3"].font = Font(strike=True)

    return xlsx({"S": [["k", "n"], ["a", None], ["b", 5], ["c", "#DIV/0!"]]}, strike)


def struck_xls():
    book = xlwt.Workbook()
    sheet = book.add_sheet("S")
    for row, label in enumerate("kabc"):
        sheet.write(row, 0, label)
    sheet.write(0, 1, "n")
    sheet.write_rich_text(1, 1, [("120", xlwt.easyfont("struck_out on")), (" 100", xlwt.Font())])
    sheet.write(2, 1, 5, xlwt.easyxf("font: struck_out on"))
    sheet.row(3).set_cell_error(1, "#DIV/0!")
    book.save(file := io.BytesIO())
    return file.getvalue()


def struck_ods():
    struck = style.Style(name="struck", family="text")
    struck.addElement(style.TextProperties(textlinethroughstyle="solid"))
    edited = ods_cell("")
    edited.firstChild.addElement(text.Span(stylename="struck", text="120"))
    edited.firstChild.addText(" 100")
    values = [
        ods_cell("n"),
        edited,
        ods_cell("5", "float", value=5, stylename="struck"),
        ods_cell("#DIV/0!"),
    ]
    return ods_of(zip(map(ods_cell, "kabc"), values, strict=True), [struck])


@pytest.mark.parametrize("make", [struck_xlsx, struck_xls, struck_ods])
def test_struck_out_text_and_errors_are_noted(make):
    parsed, [columns] = parse_file(make())

    assert columns["n"] == ("BIGINT", ["100", "5", None])
    assert parsed.outline.tables[0].notes() == [
        "Struck-out text is left out of 1 cell, on line 2.",
        "Struck-out text is still counted in 1 cell, on line 3.",
        "n has NULL for '#DIV/0!'.",
    ]


def test_values_are_read_with_a_note_if_their_formats_cannot_be():
    with zipfile.ZipFile(io.BytesIO(formatted_xlsx())) as package:
        parts = {name: package.read(name) for name in package.namelist()}
    parts["xl/styles.xml"] = parts["xl/styles.xml"].replace(b'numFmtId="164"', b'numFmtId="x"')

    parsed, [columns] = parse_file(zipped(parts))

    assert columns["rate"][1] == ["0.075", "0.5"]
    assert "formats cannot be read" in parsed.outline.tables[0].layout


def test_a_merged_label_in_an_opendocument_sheet_fills_its_rows():
    rows = [
        [ods_cell("k"), ods_cell("n")],
        [ods_cell("north", numberrowsspanned=2), ods_cell("1")],
        [table.CoveredTableCell(), ods_cell("2")],
    ]

    assert cells_of(parse_file(ods_of(rows))[1][0])["k"] == ["north", "north"]


def test_a_merged_heading_names_an_amount_that_is_beside_its_currency():
    rows = [["k", "Q2", None], ["a", "€", 750], ["b", "€", 20.5]]

    _, [columns] = parse_file(xlsx({"S": rows}, lambda book: book["S"].merge_cells("B1:C1")))

    assert cells_of(columns) == {"k": ["a", "b"], "Q2": ["750", "20.5"]}


def read_merged(rows, area):
    parsed, [cells] = parse_file(xlsx({"S": rows}, lambda book: book["S"].merge_cells(area)))
    return cells_of(cells), parsed.outline.tables[0].doubts()


def test_a_cell_that_is_merged_across_does_not_move_the_values_below_it():
    cells, _ = read_merged([["k", "Q1", "Q2"], ["a", 1, 2], ["b", 10], ["c", None, 7]], "B3:C3")

    assert (cells["Q1"], cells["Q2"]) == (["1", "10", None], ["2", None, "7"])


@pytest.mark.parametrize("amount", ["100 EUR", "CHF 100", "$100"])
@pytest.mark.parametrize(("step", "area"), [(1, "B2:B3"), (-1, "A2:A3")])
def test_an_amount_with_a_currency_that_is_merged_down_is_counted_once(amount, step, area):
    rows = [["k", "fee"], ["a", amount], ["b", None], ["c", amount]]

    assert read_merged([row[::step] for row in rows], area)[0]["fee"] == ["100", None, "100"]


@pytest.mark.parametrize(
    ("step", "area", "second", "outcome"),
    [(1, "B2:B3", None, "only in the first"), (-1, "A2:A3", "71", "repeated in each")],
)
def test_a_plain_number_that_is_merged_down_gets_a_note(step, area, second, outcome):
    rows = [["k", "n"], ["a", 71], ["b", None], ["c", 72]]

    cells, doubts = read_merged([row[::step] for row in rows], area)

    assert cells["n"] == ["71", second, "72"]
    assert doubts == [f"A number that is merged over rows, as on line 2, is {outcome} of them."]


def test_every_row_of_a_long_sheet_gets_its_format():
    def adjust(book):
        for cell in book["S"]["B"][1:]:
            cell.number_format = "0%"

    parsed, _ = parse_file(xlsx({"S": [["k", "rate"], *[["a", 0.5]] * 2000]}, adjust))

    assert parsed.text.count("a,50%\n") == 2000


@pytest.mark.parametrize(
    ("units", "cells", "note"),
    [
        (("kg", "lb"), ["5", "6"], "n in some rows is in kg, and in others is in lb."),
        (("SAR", "QAR"), ["5 SAR", "6 QAR"], "n mixes the units QAR, SAR."),
        (("$/h", "€/h"), ["5 $/h", "6 €/h"], "n mixes the units $/h, €/h."),
    ],
)
def test_the_model_is_told_when_any_units_differ(units, cells, note):
    def apply_formats(book):
        book["S"]["B2"].number_format, book["S"]["B3"].number_format = (f'0 "{u}"' for u in units)

    parsed, [table] = parse_file(xlsx({"S": [["k", "n"], ["a", 5], ["b", 6]]}, apply_formats))

    assert cells_of(table)["n"] == cells
    assert note in " ".join(parsed.outline.tables[0].notes())


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (rb'(r="\w+") (s="\d+")', rb"\2 \1"),
        (rb'(s="\d+") (t="\w+")', rb"\2 \1"),
        (rb'<c r="', rb'<c\n r="'),
        (rb' s="(\d+)"', rb" s='\1'"),
        (rb"<(/?)(?=\w)|xmlns(?==)", lambda m: b"xmlns:x" if m[1] is None else m[0] + b"x:"),
    ],
)
def test_units_are_found_however_the_cells_are_written(pattern, replacement):
    package = zipfile.ZipFile(io.BytesIO(formatted_xlsx()))
    members = {name: package.read(name) for name in package.namelist()}
    sheet = members["xl/worksheets/sheet1.xml"]
    members["xl/worksheets/sheet1.xml"] = re.sub(pattern, replacement, sheet)

    assert members["xl/worksheets/sheet1.xml"] != sheet
    assert parse_file(zipped(members))[0].text == parse_file(formatted_xlsx())[0].text


def test_a_cell_between_two_pieces_of_a_sheet_keeps_its_unit(monkeypatch):
    expected = parse_file(formatted_xlsx())[0].text
    monkeypatch.setattr(cell_styles, "_PIECE_BYTES", 97)

    assert parse_file(formatted_xlsx())[0].text == expected


def test_a_code_keeps_the_zeros_that_its_format_shows():
    def apply_formats(book):
        book["S"]["B2"].number_format = book["S"]["B3"].number_format = "00000"

    excel = xlsx({"S": [["k", "zip"], ["a", 501], ["b", 90210]]}, apply_formats)
    rows = [
        [ods_cell(k), ods_cell(f"{n:05}", "float", value=n)] for k, n in (("a", 501), ("b", 90210))
    ]

    for data in (excel, ods_of([[ods_cell("k"), ods_cell("zip")], *rows])):
        assert parse_file(data)[1][0]["zip"] == ("VARCHAR", ["00501", "90210"])


def test_the_model_is_told_that_comments_are_not_read():
    def comment(book):
        book["S"]["B2"].comment = Comment("It should be 7.", "Ann")

    parsed, _ = parse_file(xlsx({"S": [["k", "n"], ["a", 1]]}, comment))

    assert "comments on cells, which are not read" in parsed.outline.tables[0].notes()[0]


SALES = [["region", "amount"], *([f"region {n}", n * n] for n in range(10))]
ABOUT = [["About this file"], ["Exported by finance"], ["Amounts are net"]]


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (ABOUT, ["Data", "First"]),
        ([["Author", "Ann"], ["Source", "Ledger"], ["Status", "Final"]], ["Data", "First"]),
        ([["k", "n"], ["a", 1]], ["First", "Data"]),
        ([["name", "team"], *([f"name {n}", "red"] for n in range(20))], ["First", "Data"]),
    ],
    ids=["remarks", "labels and values", "small table", "larger table of text"],
)
def test_a_short_sheet_of_notes_is_not_the_main_table(first, expected):
    parsed, _ = parse_file(xlsx({"First": first, "Data": SALES}))

    assert [table.label for table in parsed.outline.tables] == expected
    assert parsed.outline.tables[0].name == "data"


def test_a_hidden_sheet_does_not_replace_a_sheet_of_notes():
    def hide(book):
        book["Data"].sheet_state = "hidden"

    parsed, _ = parse_file(xlsx({"About": ABOUT, "Data": SALES}, hide))

    assert [table.label for table in parsed.outline.tables] == ["About", "Data"]
