"""Read the records in XML as tables.

An element that repeats inside its parent is a *record*, and each kind of record is a table. Its
attributes, and the values in the elements inside it, are its columns. A record inside another one
also has the row number of that one, so that a query can join the two tables.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from xml.etree.ElementTree import Element, ParseError, XMLParser
from xml.parsers.expat import ErrorString

from langchain_hivemem.documents.document import MAX_CELLS, DocumentError, check_size, local_name
from langchain_hivemem.documents.sheets import NO_STYLES_REMARK, Sheet

XmlPath = tuple[str, ...]
"""The names of the elements that lead to a value. An attribute's name starts with `@`."""

_MAX_NODES = 10_000_000  # More would exceed the limit on memory, but only after a long time.
_MAX_DEPTH = 100
_MAX_EXCEL_INDEX = 1 << 20
_SCHEMA_NAMESPACE = "{http://www.w3.org/2001/XMLSchema"
_EXCEL_NAMESPACE = "{urn:schemas-microsoft-com:office:spreadsheet}"
# In `<field name="price">5</field>`, the attribute is the column's name.
_GENERIC_TAG = re.compile(r"field|col(?:umn)?|prop(?:erty)?|attr(?:ibute)?|cell|value|str", re.I)


@dataclass(frozen=True)
class RecordList:
    """The records of one kind."""

    name: str
    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class XmlContent:
    lists: list[RecordList]
    """The main list comes first."""
    others: dict[str, str]
    """The values that are outside all records."""
    sheets: list[Sheet] = field(default_factory=list)
    """The sheets of a workbook in Excel's old XML format, which has no records."""


def read_xml(data: bytes) -> XmlContent:
    """Read XML in UTF-8. A document in which nothing repeats is one record."""
    check_size(data.count(b"<") + data.count(b'="'), _MAX_NODES, "tags and attributes")
    # Expat loads no external entities, and limits the expansion of internal ones.
    parser = XMLParser(encoding="utf-8")
    try:
        parser.feed(data.removeprefix(b"\xef\xbb\xbf").lstrip())
        root = parser.close()
    except ParseError as error:
        raise DocumentError(
            f"it is not valid XML: {ErrorString(error.code)} on line {error.position[0]:,}"
        ) from None
    if root.tag == f"{_EXCEL_NAMESPACE}Workbook":
        return XmlContent([], {}, list(map(_worksheet, root.iterfind("{*}Worksheet"))))
    path: XmlPath = (_name(root),)
    collector = _Collector(set(_repeated_paths(root, path)))
    outside: dict[XmlPath, str] = {}
    collector.collect(root, path, outside, None)
    if not collector.tables:
        return XmlContent([_record_list(path, [outside])], {})
    for path, rows in collector.tables.items():
        if any(other[: len(path)] == path != other for other in collector.tables):
            for number, row in enumerate(rows, 1):
                row[_row_key(path)] = str(number)
    sizes = {path: sum(map(len, rows)) for path, rows in collector.tables.items()}
    # The main list is the outermost one that holds most of the values.
    weights = {
        path: sum(size for other, size in sizes.items() if other[: len(path)] == path)
        for path in sizes
    }
    paths = sorted(sizes, key=lambda path: (-weights[path], len(path)))
    others = dict(zip(_column_names(list(outside)), outside.values(), strict=True))
    return XmlContent([_record_list(path, collector.tables[path]) for path in paths], others)


def _worksheet(element: Element) -> Sheet:
    """Read a sheet. A row or a cell has an index only if it does not follow the one before it."""

    def number(item: Element, attribute: str) -> int:
        return min(int(item.get(_EXCEL_NAMESPACE + attribute, 0)), _MAX_EXCEL_INDEX)

    rows: list[list[str]] = []
    cell_count = 0
    for row in element.iterfind("{*}Table/{*}Row"):
        cells: list[str] = []
        for cell in row.iterfind("{*}Cell"):
            cells += [""] * (number(cell, "Index") - 1 - len(cells))
            data = cell.find("{*}Data")
            cells.append("" if data is None else "".join(data.itertext()))
            cells += [""] * number(cell, "MergeAcross")
            check_size(cell_count + len(cells), MAX_CELLS, "cells")
        cell_count += len(cells)
        rows += [[]] * (number(row, "Index") - 1 - len(rows)) + [cells]
    width = max(map(len, rows), default=0)
    check_size(len(rows) * width, MAX_CELLS, "cells")
    padded = [cells + [""] * (width - len(cells)) for cells in rows]
    return Sheet(padded, element.get(f"{_EXCEL_NAMESPACE}Name", "Sheet"), remark=NO_STYLES_REMARK)


def _row_key(path: XmlPath) -> XmlPath:
    """Return the column that has the row numbers of the records at `path`."""
    return (*path, f"{path[-1]}_row")


def _is_named_field(element: Element) -> bool:
    return "name" in element.attrib and bool(_GENERIC_TAG.fullmatch(local_name(element.tag)))


def _name(element: Element) -> str:
    return element.attrib["name"] if _is_named_field(element) else local_name(element.tag)


def _is_prose(element: Element) -> bool:
    """Return whether the elements inside one are the markup of its text."""
    # Text before several elements is a value or a title of its own.
    ends_in_markup = len(element) == 1 and not len(element[0]) and (element.text or "").strip()
    return bool(ends_in_markup) or any((child.tail or "").strip() for child in element)


def _children(element: Element) -> list[Element]:
    """Return the elements inside one that hold its values."""
    if not len(element) or _is_prose(element):
        return []
    return [child for child in element if not child.tag.startswith(_SCHEMA_NAMESPACE)]


def _repeated_paths(element: Element, path: XmlPath) -> Iterator[XmlPath]:
    if len(path) > _MAX_DEPTH:
        raise DocumentError(f"it is nested more than {_MAX_DEPTH} levels deep, which is the limit")
    children = _children(element)
    names = list(map(_name, children))
    if len(set(names)) < len(names):
        yield from ((*path, name) for name, count in Counter(names).items() if count > 1)
    for child, name in zip(children, names, strict=True):
        if len(child):
            yield from _repeated_paths(child, (*path, name))


@dataclass
class _Collector:
    """Gathers the values of a document into its records."""

    repeated: set[XmlPath]
    tables: dict[XmlPath, list[dict[XmlPath, str]]] = field(default_factory=dict)
    _paths: dict[XmlPath, XmlPath] = field(default_factory=dict)

    def _extend(self, path: XmlPath, name: str) -> XmlPath:
        """Return a longer path. Every record shares the same tuples, to save memory."""
        longer = (*path, name)
        return self._paths.setdefault(longer, longer)

    def collect(
        self, element: Element, path: XmlPath, record: dict[XmlPath, str], owner: XmlPath | None
    ) -> None:
        """Add an element's values to `record`, which is the last row of the table `owner`."""
        if path in self.repeated:
            record = {_row_key(owner): str(len(self.tables[owner]))} if owner else {}
            self.tables.setdefault(path, []).append(record)
            owner = path
        for name, value in element.attrib.items():
            is_name = name == "name" and _is_named_field(element)
            if not is_name and not name.startswith(_SCHEMA_NAMESPACE):
                key = self._extend(path, f"@{local_name(name)}")
                while key in record:  # Attributes of two namespaces can have the same name.
                    key = self._extend(path, f"{key[-1]}_2")
                record[key] = value
        if len(element) and _is_prose(element):
            record[path] = " ".join(filter(None, _prose_pieces(element)))
        elif (text := (element.text or "").strip()) or not len(element):
            record[path] = text
        for child in _children(element):
            self.collect(child, self._extend(path, _name(child)), record, owner)
            child.clear()  # This frees its memory.


def _prose_pieces(element: Element) -> Iterator[str]:
    """Yield an element's text, and then the attributes of its markup, such as a link's address."""
    yield from map(str.strip, element.itertext())
    for child in element.iterfind(".//*"):
        yield from (f"({local_name(name)}: {value})" for name, value in child.attrib.items())


def _record_list(path: XmlPath, records: list[dict[XmlPath, str]]) -> RecordList:
    keys = list(dict.fromkeys(key for record in records for key in record))
    check_size(len(keys) * len(records), MAX_CELLS, "cells")
    # An empty element that has attributes, or has children elsewhere, is not a column itself.
    parents = {key[:length] for key in keys for length in range(len(key))}
    keys = [key for key in keys if key not in parents or any(row.get(key) for row in records)]
    rows = [[record.get(key, "") for key in keys] for record in records]
    return RecordList(path[-1], _column_names(keys), rows)


def _column_names(paths: list[XmlPath]) -> list[str]:
    """Name each value after its element or attribute, and add its parents if that is not unique."""
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))
    lengths = dict.fromkeys(paths, 1)
    for _ in range(_MAX_DEPTH):
        names = {path: "_".join(path[-lengths[path] :]).replace("@", "") for path in paths}
        counts = Counter(names.values())
        longer = [
            path for path in paths if counts[names[path]] > 1 and lengths[path] < len(path) - shared
        ]
        if not longer:
            break
        lengths |= {path: lengths[path] + 1 for path in longer}
    return list(names.values())
