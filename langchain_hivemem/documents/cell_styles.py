"""Find what a workbook's formatting says about its cells: units, struck-out text and errors.

Calamine, which reads the values, does not report formats. Each function here yields a `CellStyle`
for the few cells that have such a format, and reads nothing else.
"""

import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from posixpath import join, normpath
from string import digits
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser, fromstring, iterparse

from langchain_hivemem.documents.document import local_name
from langchain_hivemem.documents.sheets import PERCENT, UNIT, Merge

StyleReader = Callable[[str], Iterable["CellStyle"]]
"""Returns the styles of the sheet with a name."""

# Excel does not store its built-in formats.
_BUILT_IN_UNITS = dict.fromkeys((5, 6, 7, 8, 42, 44), "$") | dict.fromkeys((9, 10), PERCENT)
_FORMAT_TOKEN = re.compile(r'\[\$([^\]-]*)[^\]]*\]|"([^"]*)"|\\(.)|\[[^\]]*\]|[_*].|(.)')
_SCALED = re.compile(r"[0#],(?![0#])")
_PLAIN_NUMBER = re.compile(r"[-+(]*[0#?,.]+\)?")
_STRIKE = rb"strike\b"
# Spreadsheets and most libraries start every cell with its reference, and then any style.
_STYLED_CELL = re.compile(r'<c r="([A-Z]+)(\d+)" s="(\d+)"')
_UNUSUAL_CELLS = (rb'<c\b(?! r="[A-Z]+\d+"(?: s="\d+"|(?: t="\w+")?/?>))', rb":c\b")
_PIECE_BYTES = 1 << 20
_XML_PIECE_BYTES = 1 << 14


class CellStyle(NamedTuple):
    """What is special about one cell. It is a named tuple, because there may be millions."""

    row: int
    column: int
    unit: str | None = None
    is_struck: bool = False
    text: str | None = None
    """The cell's error, or what is left of its text without the struck-out parts."""
    merge: Merge | None = None


@cache
def format_unit(number_format: str) -> str | None:
    """Return the unit of a number format such as `[$¥-411]#,##0` or `0 "kg"`, or `PERCENT`.

    A format that pads a code with zeros is returned as those zeros.
    """
    literal = pattern = ""
    for currency, quoted, escaped, plain in _FORMAT_TOKEN.findall(number_format):
        if currency or plain == "%":
            return str(currency.strip() or PERCENT)
        if plain == ";":  # The other sections are for negative numbers, zero and text.
            break
        literal += quoted + escaped + plain.strip("0#?,.")
        pattern += plain.strip()
    literal = literal.strip(" \xa0()+-")
    if literal == "%":  # In quotes, the sign does not multiply the number by 100.
        return "percent"
    if UNIT.fullmatch(literal):
        return literal
    if re.fullmatch("0{4,20}", number_format):
        return number_format
    if _SCALED.search(pattern):  # Only what is shown is in thousands, so `$K` would be wrong.
        return sign[0] if (sign := UNIT.search(literal)) else None
    is_unit = re.search(r"[^\W\d]", literal) and _PLAIN_NUMBER.fullmatch(UNIT.sub("", pattern))
    return literal if is_unit else None


def column_number(letters: str) -> int:
    """Return 0 for `A`, 26 for `AA`, and so on."""
    number = 0
    for letter in letters:
        number = number * 26 + ord(letter) - ord("A") + 1
    return number - 1


def _unstruck_text(runs: list[tuple[str, bool]]) -> dict[str, Any]:
    """Return the `CellStyle` fields for rich text, given each run and whether it is struck out."""
    if not any(is_struck and text.strip() for text, is_struck in runs):
        return {"is_struck": False}
    rest = " ".join("".join(" " if is_struck else text for text, is_struck in runs).split())
    return {"is_struck": True, "text": rest or None}


def _attributes(element: Element) -> dict[str, str]:
    return {local_name(name): value for name, value in element.attrib.items()}


def xlsx_styles(package: zipfile.ZipFile) -> StyleReader:
    def parse(name: str) -> Element:
        return fromstring(package.read(name) if name in package.namelist() else "<none/>")

    targets = {
        link.get("Id"): normpath(join("/xl", link.get("Target", "")))[1:]
        for link in parse("xl/_rels/workbook.xml.rels")
    }
    paths = {
        sheet.get("name"): targets.get(_attributes(sheet).get("id"))
        for sheet in parse("xl/workbook.xml").iterfind("{*}sheets/{*}sheet")
    }
    styles = parse("xl/styles.xml")
    units: dict[int, str | None] = dict(_BUILT_IN_UNITS)
    for number_format in styles.iterfind("{*}numFmts/{*}numFmt"):
        code = number_format.get("formatCode", "")
        units[int(number_format.get("numFmtId", 0))] = format_unit(code)
    fonts = styles.findall("{*}fonts/{*}font")
    struck_fonts = {str(index) for index, font in enumerate(fonts) if _has_strike(font)}
    formats = {}
    for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
        unit = units.get(int(style.get("numFmtId", 0)))
        is_struck = style.get("fontId") in struck_fonts
        if unit or is_struck:
            formats[str(index)] = unit, is_struck
    strings = {}
    if _contains(package, "xl/sharedStrings.xml", _STRIKE):
        items = enumerate(parse("xl/sharedStrings.xml"))
        strings = {str(index): item for index, item in items if item.find("{*}r") is not None}

    def read_sheet(name: str) -> Iterable[CellStyle]:
        path = paths.get(name) or ""
        has_strike = bool(strings) or any(is_struck for _, is_struck in formats.values())
        if has_strike or _contains(package, path, _STRIKE, b't="e"'):
            return parse_sheet(path)
        if not formats:
            return ()
        if "0" in formats or _contains(package, path, *_UNUSUAL_CELLS):
            return parse_sheet(path)
        return _search_units(package, path, {index: unit for index, (unit, _) in formats.items()})

    def parse_sheet(path: str) -> Iterator[CellStyle]:
        row, number_of = -1, cache(column_number)
        for element in _xlsx_rows(package, path):
            # A row or a cell without a reference follows the one before it.
            row, column = int(element.get("r", row + 2)) - 1, -1
            for cell in element:
                reference = cell.get("r")
                column = number_of(reference.rstrip(digits)) if reference else column + 1
                unit, is_struck = formats.get(cell.get("s", "0"), (None, False))
                text = None
                if (kind := cell.get("t")) == "e":
                    unit, is_struck, text = None, False, cell.findtext("{*}v")
                elif kind == "inlineStr" or (kind == "s" and strings):
                    shared = strings.get(cell.findtext("{*}v", ""))
                    rich = shared if kind == "s" else cell.find("{*}is")
                    fields = _xlsx_rich_text(rich, is_struck)
                    is_struck, text = fields.get("is_struck", is_struck), fields.get("text")
                if (unit or is_struck or text) and len(cell):
                    yield CellStyle(row, column, unit, is_struck, text)

    return read_sheet


def _has_strike(font: Element) -> bool:
    strike = font.find("{*}strike")
    return strike is not None and strike.get("val") not in ("0", "false")


def _xlsx_rich_text(text: Element | None, is_cell_struck: bool) -> dict[str, Any]:
    runs = []
    for run in () if text is None else text.iterfind("{*}r"):
        font = run.find("{*}rPr")
        runs.append(
            (run.findtext("{*}t", ""), is_cell_struck if font is None else _has_strike(font))
        )
    return _unstruck_text(runs) if runs else {}


def _pieces(package: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """Yield a member's XML in pieces that do not split a tag."""
    if name in package.namelist():
        with package.open(name) as member:
            tail = b""
            for piece in iter(partial(member.read, _PIECE_BYTES), b""):
                end = piece.rfind(b">") + 1
                yield tail + piece[:end]
                tail = piece[end:]


def _contains(package: zipfile.ZipFile, name: str, *patterns: bytes) -> bool:
    """Search a member's bytes, which is much faster than parsing it."""
    return any(re.search(item, piece) for piece in _pieces(package, name) for item in patterns)


def _search_units(
    package: zipfile.ZipFile, path: str, units: dict[str, str | None]
) -> Iterator[CellStyle]:
    """Yield the cells whose style has a unit, without parsing a sheet that has no unusual cells."""
    number_of = cache(column_number)
    for piece in _pieces(package, path):
        for letters, row, style in _STYLED_CELL.findall(piece.decode("latin-1")):
            if unit := units.get(style):
                yield CellStyle(int(row) - 1, number_of(letters), unit)


def _xlsx_rows(package: zipfile.ZipFile, path: str) -> Iterator[Element]:
    """Yield a sheet's rows. `iterparse` is much slower, because it reports every element."""
    builder = TreeBuilder()
    document, parser = builder.start("document", {}), XMLParser(target=builder)
    with package.open(path) as sheet:
        while True:
            parser.feed(piece := sheet.read(_XML_PIECE_BYTES))
            for rows in document.iterfind("*/{*}sheetData"):
                complete = slice(-1 if piece else None)  # The last row may continue.
                yield from rows[complete]
                del rows[complete]
            if not piece:
                return


def xls_styles(data: bytes) -> StyleReader:
    import xlrd  # type: ignore[import-untyped]

    book = xlrd.open_workbook(
        file_contents=data,
        formatting_info=True,
        on_demand=True,
        ragged_rows=True,
        ignore_workbook_corruption=True,
    )
    units = {key: format_unit(item.format_str or "") for key, item in book.format_map.items()}

    def is_struck(font_index: int) -> bool:
        return font_index < len(book.font_list) and bool(book.font_list[font_index].struck_out)

    def read_sheet(name: str) -> Iterator[CellStyle]:
        sheet = book.sheet_by_name(name)
        for row in range(sheet.nrows):
            for column, cell in enumerate(sheet.row(row)):
                style = book.xf_list[cell.xf_index]
                fields = {
                    "unit": units.get(style.format_key),
                    "is_struck": is_struck(style.font_index),
                }
                if cell.ctype == xlrd.XL_CELL_ERROR:
                    fields = {"text": xlrd.error_text_from_code.get(cell.value)}
                elif changes := sheet.rich_text_runlist_map.get((row, column)):
                    starts, fonts = zip((0, style.font_index), *changes, strict=True)
                    bounds = zip(starts, [*starts[1:], None], fonts, strict=True)
                    runs = [
                        (cell.value[start:stop], is_struck(font)) for start, stop, font in bounds
                    ]
                    fields = _unstruck_text(runs)
                if any(fields.values()):
                    yield CellStyle(row, column, **fields)  # type: ignore[arg-type]
        book.unload_sheet(name)

    return read_sheet


def ods_styles(package: zipfile.ZipFile) -> StyleReader:
    """Read the styles of an OpenDocument workbook, and its merged cells, which Calamine omits."""
    sheets: dict[str, list[tuple[range, range, dict[str, Any]]]] = {}
    struck_styles: set[str] = set()
    areas: list[tuple[range, range, dict[str, Any]]] = []
    column_styles: list[str | None] = []
    row = 0
    with package.open("content.xml") as content:
        for _, element in iterparse(content):
            tag = local_name(element.tag)
            if tag == "style":
                lines = (_attributes(child).get("text-line-through-style") for child in element)
                if set(lines) - {None, "none"}:
                    struck_styles.add(_attributes(element).get("name", ""))
            elif tag == "table-column":
                attributes = _attributes(element)
                count = min(int(attributes.get("number-columns-repeated", 1)), 1 << 14)
                column_styles += [attributes.get("default-cell-style-name")] * count
            elif tag == "table-row":
                rows = range(row, row + int(_attributes(element).get("number-rows-repeated", 1)))
                for columns, fields in _ods_cells(element, row, struck_styles, column_styles):
                    areas.append((rows, columns, fields))
                row = rows.stop
                element.clear()
            elif tag == "table":
                sheets[_attributes(element).get("name", "")] = areas
                areas, column_styles, row = [], [], 0
    return lambda name: (
        CellStyle(row, column, **fields)
        for rows, columns, fields in sheets.get(name, ())
        for row in rows
        for column in columns
    )


def _ods_cells(
    row: Element, top: int, struck_styles: set[str], column_styles: list[str | None]
) -> Iterator[tuple[range, dict[str, Any]]]:
    """Yield the columns and the `CellStyle` fields of each formatted cell in a row."""
    left = 0
    for cell in row:
        attributes = _attributes(cell)
        columns = range(left, left + int(attributes.get("number-columns-repeated", 1)))
        if kind := attributes.get("value-type"):
            style = attributes.get("style-name") or next(iter(column_styles[left : left + 1]), None)
            runs = []
            for paragraph in cell.iterfind("{*}p"):
                runs.append((f" {paragraph.text or ''}", style in struck_styles))
                for span in paragraph:
                    is_struck = _attributes(span).get("style-name", style) in struck_styles
                    runs.append(("".join(span.itertext()) or " ", is_struck))
                    runs.append((span.tail or "", style in struck_styles))
            fields, shown = _unstruck_text(runs), "".join(text for text, _ in runs).strip()
            if kind == "error":
                fields["text"] = shown
            elif kind == "percentage":
                fields["unit"] = PERCENT
            elif kind in ("currency", "float"):
                sign = UNIT.search(shown)
                unit = sign and format_unit(f'"{sign[0]}"')
                fields["unit"] = unit or attributes.get("currency")
                if re.fullmatch(r"0\d{3,}", shown):
                    fields["unit"] = "0" * len(shown)
            height, width = (
                int(attributes.get(f"number-{side}-spanned", 1)) for side in ("rows", "columns")
            )
            if height * width > 1:
                fields["merge"] = Merge(range(top, top + height), range(left, left + width))
            if any(fields.values()):
                yield columns, fields
        left = columns.stop
