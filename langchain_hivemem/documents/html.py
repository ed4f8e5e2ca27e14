"""Convert a web page to Markdown, and its tables to rows of cells.

The cells are read from the page's tree and not from the Markdown, so their text has no markup.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from langchain_hivemem.documents.document import MAX_CELLS, Document, check_size, clean_title
from langchain_hivemem.documents.sheets import FormattedCell, Merge, Sheet, apply_merges
from langchain_hivemem.utils.text import count_text

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser, LexborNode

_Section = tuple[str, list[list["LexborNode"]]]
"""The tag of a table's head, body or foot, and the cells of each of its rows."""

_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)
# The converter escapes backslashes even with escaping off, so this noncharacter stands in for them.
_BACKSLASH = "\ufdd0"

_STRUCK_TAGS = {"del", "s", "strike"}
_BLOCK_TAGS = {"br", "p", "div", "li", "dt", "dd", "td", "th", "hr", "pre", "blockquote", "section"}
_PLAIN_TAGS = {"p", "div", "span", "a", "b", "strong"}
_FONT_TAGS = {"span", "font", "b", "strong", "i", "em", "u", "ins", *_STRUCK_TAGS}
_HEADING_TAGS = {f"h{level}" for level in range(1, 7)}
_UNSEEN_TAGS = {"script", "style", "template", "svg", "noscript"}
_STRUCK_STYLE = re.compile(r"text-decoration(?:-line)?\s*:[^;]*line-through", re.IGNORECASE)
_NO_DISPLAY = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_INVISIBLE = re.compile(r"visibility\s*:\s*hidden", re.IGNORECASE)
_STYLE_RULE = re.compile(r"(?:^|(?<=[{}]))([^{}]*+)\{([^{}]*+)\}")
_STYLE_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)|<!--|-->", re.DOTALL)
# Tailwind and Bootstrap define these classes in style sheets that the page only links to.
_STRUCK_CLASSES = ".line-through, .text-decoration-line-through, .strikethrough, .strike"
# This matches superscripts such as [1] or [note 2]. Others are kept, so 10² does not become 102.
_FOOTNOTE_MARK = re.compile(r"\s*\[[\w ]{1,12}\]\s*")
_SPACES = re.compile(r"[ \t\r\n\f]+")
_MAX_DEPTH = 200  # The converter has a lower limit, so a deeper page gets a note.
_MAX_COLUMN_SPAN = 1000  # This is the limit in the HTML standard.


def read_html(html: str) -> Document:
    """Return a page's text as Markdown, and a sheet for each of its tables."""
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    sheets = []
    if re.search("<table|line-through|strike", html, re.IGNORECASE):
        from selectolax.lexbor import LexborHTMLParser

        tree = LexborHTMLParser(html)
        _mark_struck_text(tree)
        sheets = _read_tables(tree)
        html = tree.html or ""
    options = ConversionOptions(
        # Forms are kept, because some sites put the whole page inside one.
        preprocessing=PreprocessingOptions(remove_forms=False),
        compact_tables=True,
        br_in_tables=True,
        sup_symbol="^",
        inline_data_media="alt_text_only",
    )
    page = convert(html.replace("\\", _BACKSLASH), options)
    text = _FRONT_MATTER.sub("", page.content or "").replace(_BACKSLASH, "\\").strip() + "\n"
    title = clean_title((page.metadata.document.title or "").replace(_BACKSLASH, "\\"))
    notes = [] if text.strip() else ["The page has no text; its scripts may be what draws it."]
    if any("depth" in str(warning.kind).lower() for warning in page.warnings):
        notes = ["Part of the page is nested too deeply, and is left out."]
    return Document(text, title, sheets=sheets, notes=notes)


def _mark_struck_text(tree: "LexborHTMLParser") -> None:
    """Put `<del>` around the text that a style strikes out."""
    from selectolax.lexbor import SelectolaxError

    struck = [node for node in tree.css("[style]") if _STRUCK_STYLE.search(_style(node))]
    selectors = [_STRUCK_CLASSES]
    for sheet in tree.css("style"):
        rules = _STYLE_RULE.findall(_STYLE_COMMENT.sub("", sheet.text()))
        selectors += [selector for selector, style in rules if _STRUCK_STYLE.search(style)]
    for selector in selectors:
        with suppress(SelectolaxError):  # Browsers also skip a rule that they cannot parse.
            struck += tree.css(selector.rpartition(";")[2].strip())
    texts = {
        node.mem_id: node
        for element in struck
        for node in element.traverse(include_text=True)
        if node.is_text_node and node.text().strip()
    }
    for node in texts.values():
        if node.parent and node.parent.tag not in _STRUCK_TAGS | _UNSEEN_TAGS:
            wrapper = tree.create_node("del")
            wrapper.insert_child(node.text())
            node.replace_with(wrapper)


def _style(node: "LexborNode") -> str:
    return node.attributes.get("style") or ""


def _is_removed(node: "LexborNode") -> bool:
    """Return whether an element is hidden in a way that leaves no gap."""
    attributes = node.attributes
    return bool(attributes) and ("hidden" in attributes or bool(_NO_DISPLAY.search(_style(node))))


def _is_hidden(node: "LexborNode") -> bool:
    return _is_removed(node) or bool(_INVISIBLE.search(_style(node)))


def _ancestors(node: "LexborNode | None") -> Iterator["LexborNode"]:
    """Yield an element and the elements around it."""
    while node is not None and node.is_element_node:
        yield node
        node = node.parent


def _read_tables(tree: "LexborHTMLParser") -> list[Sheet]:
    """Return the tables in order. A table follows those in it. Menus and hidden ones are last."""
    shown: list[Sheet] = []
    hidden: list[Sheet] = []
    enclosing: list[tuple[int, Sheet]] = []
    heading, cell_count = None, 0
    for node in tree.css(", ".join(["table", *_HEADING_TAGS])):
        if node.tag != "table":
            heading = node.text()
            continue
        ancestors = list(islice(_ancestors(node), _MAX_DEPTH))
        if len(ancestors) == _MAX_DEPTH:
            continue
        is_hidden = any(map(_is_hidden, ancestors))
        is_menu = any(ancestor.tag == "nav" for ancestor in ancestors)
        sheet = _read_table(node, heading, "The table is hidden." if is_hidden else None)
        cell_count += sum(map(len, sheet.rows))
        check_size(cell_count, MAX_CELLS, "cells")
        depth = sum(ancestor.tag == "table" for ancestor in ancestors)
        while enclosing and enclosing[-1][0] >= depth:
            shown.append(enclosing.pop()[1])
        if is_hidden or is_menu:
            hidden.append(sheet)
        else:
            enclosing.append((depth, sheet))
    return [*shown, *(sheet for _, sheet in reversed(enclosing)), *hidden]


@dataclass(frozen=True)
class _Cell:
    text: str
    area: Merge
    is_heading: bool
    has_struck_text: bool


def _read_table(table: "LexborNode", heading: str | None, remark: str | None) -> Sheet:
    sections = _sections(table)
    hidden_count = _drop_hidden_cells([row for _, rows in sections for row in rows])
    cells = list(_place_cells(sections))
    height = max((cell.area.rows.stop for cell in cells), default=0)
    width = max((cell.area.columns.stop for cell in cells), default=0)
    check_size(height * width, MAX_CELLS, "cells")
    rows = [[""] * width for _ in range(height)]
    for cell in cells:
        rows[cell.area.rows.start][cell.area.columns.start] = cell.text
    header_count = _count_header_rows(cells)
    merged = [cell for cell in cells if len(cell.area.rows) > 1 or len(cell.area.columns) > 1]
    doubts = apply_merges(rows, [cell.area for cell in merged])
    if header_count > 1 or (header_count and [cell.is_heading for cell in cells[:2]] == [True] * 2):
        rows = _join_header_rows(rows, header_count, merged)
    if count := sum(cell.has_struck_text for cell in cells):
        doubts.append(
            f"Struck-out text is left out of {count_text(count, 'cell')}, "
            "or is between ~~ if the cell has no other text."
        )
    if hidden_count:
        doubts.append(f"Hidden cells are left out ({count_text(hidden_count, 'cell')}).")
    caption = next((child.text() for child in table.iter() if child.tag == "caption"), None)
    return Sheet(rows, title=clean_title(caption or heading), remark=remark, doubts=doubts)


def _children(node: "LexborNode", *tags: str) -> list["LexborNode"]:
    return [child for child in node.iter() if child.tag in tags]


def _sections(table: "LexborNode") -> list[_Section]:
    """Return a table's sections in the order in which they are shown."""
    return [
        (tag, [_children(row, "td", "th") for row in _children(section, "tr")])
        for tag in ("thead", "tbody", "tfoot")
        for section in _children(table, tag)
    ]


def _drop_hidden_cells(rows: list[list["LexborNode"]]) -> int:
    """Remove the cells that take up no column, and count those with text. A whole column stays."""
    hidden = [{at for at, cell in enumerate(row) if _is_removed(cell)} for row in rows]
    in_all_rows = set.intersection(
        *[positions for row, positions in zip(rows, hidden, strict=True) if len(row) > 1] or [set()]
    )
    return sum(
        bool(row.pop(at).text().strip())
        for row, positions in zip(rows, hidden, strict=True)
        for at in sorted(positions - in_all_rows, reverse=True)
    )


def _place_cells(sections: list[_Section]) -> Iterator[_Cell]:
    """Yield a table's cells with the rows and columns that they cover, as a browser places them."""
    top = 0
    for tag, rows in sections:
        end = top + len(rows)
        next_free_row: dict[int, int] = {}
        for row_number, row in enumerate(rows, top):
            column = 0
            for node in row:
                while next_free_row.get(column, 0) > row_number:
                    column += 1
                # A cell never extends past its section, and `rowspan="0"` extends to its end.
                bottom = min(row_number + (_span(node, "rowspan") or end), end)
                right = column + min(_span(node, "colspan") or 1, _MAX_COLUMN_SPAN)
                check_size(end * right, MAX_CELLS, "cells")
                if "rowspan" in node.attributes:
                    node.attrs["rowspan"] = str(bottom - row_number)  # The Markdown needs this too.
                    next_free_row.update(dict.fromkeys(range(column, right), bottom))
                text, has_struck_text = _cell_text(node)
                is_heading = node.tag == "th" or tag == "thead"
                area = Merge(range(row_number, bottom), range(column, right))
                yield _Cell(text, area, is_heading, has_struck_text)
                column = right
        top = end


def _span(cell: "LexborNode", attribute: str) -> int:
    match = re.match(r"\s*\+?(\d{1,9})", cell.attributes.get(attribute) or "")
    return int(match[1]) if match else 1


def _count_header_rows(cells: list[_Cell]) -> int:
    """Count the rows above the data. A row below the names with only a left heading is data."""
    filled = [(cell.area.rows.start, cell) for cell in cells if cell.text]
    first_data_row = min((row for row, cell in filled if not cell.is_heading), default=1)
    last_row_of_names = max(
        (row for row, cell in filled if cell.area.columns.start and row < first_data_row),
        default=first_data_row,
    )
    return min(first_data_row, last_row_of_names + 1)


def _join_header_rows(rows: list[list[str]], count: int, merged: list[_Cell]) -> list[list[str]]:
    """Return the rows with the first `count` of them joined into one, except for any titles."""
    is_used = list(map(any, zip(*rows[count:] or rows, strict=True)))
    for cell in merged:
        top, columns = cell.area.rows.start, cell.area.columns
        # A heading above a group of columns is repeated in each of them. A title is not.
        if top < count and len(columns) < len(rows[top]):
            for column in columns:
                rows[top][column] = cell.text if is_used[column] or column == columns[0] else ""
    titles = [row for row in rows[: count - 1] if not any(row[1:])]
    header_rows = [row for row in rows[:count] if row not in titles]
    parts_by_column = zip(*header_rows, strict=True)
    names = (" ".join(dict.fromkeys(filter(None, parts))) for parts in parts_by_column)
    header: list[str] = [FormattedCell(name, is_heading=True) for name in names]
    return [*titles, header, *rows[count:]]


@dataclass(frozen=True)
class _Run:
    """A piece of a cell's text."""

    text: str
    markup: tuple[str, ...]
    """The tags around it, each with its style or its id. A line break has the markup `("br",)`."""

    @property
    def is_struck(self) -> bool:
        return not _STRUCK_TAGS.isdisjoint(self.markup)


def _cell_text(cell: "LexborNode") -> tuple[str, bool]:
    """Return what a cell says, and whether some of its text is struck out."""
    child = cell.child
    # Most cells have one piece of text, perhaps in a paragraph or a link.
    while (
        child is not None
        and child.next is None
        and child.tag in _PLAIN_TAGS
        and not _is_hidden(child)
    ):
        child = child.child
    if child is not None and child.is_text_node and child.next is None:
        return _SPACES.sub(" ", child.text()).strip(), False
    runs = list(_runs(cell))
    struck = _join_runs([run for run in runs if run.is_struck or not run.text.strip()])
    text = _join_runs([_Run(" ", run.markup) if run.is_struck else run for run in runs])
    if struck and not any(map(str.isalnum, text)):
        return f"~~{struck}~~", True
    # An image may be all that a cell has, as a flag or a check mark is.
    text = text or " ".join(image.attributes.get("alt") or "" for image in cell.css("img"))
    return text.strip(), bool(struck)


def _runs(cell: "LexborNode") -> Iterator[_Run]:
    """Yield the text that a reader sees in a cell. It uses no recursion, as pages nest deeply."""
    line_break = _Run(" ", ("br",))
    pending: list[tuple[LexborNode | None, tuple[str, ...]]] = [(cell, ())]
    while pending:
        node, markup = pending.pop()
        if node is None:
            yield line_break
        elif node.is_text_node:
            yield _Run(node.text(), markup)
        elif not node.is_element_node or node.tag in _UNSEEN_TAGS or (markup and _is_hidden(node)):
            continue
        elif node.tag == "table" and "table" in markup:
            continue  # Each table is read on its own, so only one level is repeated in a cell.
        elif node.tag == "sup":
            text = node.text().strip()
            if text and not _FOOTNOTE_MARK.fullmatch(text):
                yield _Run(f"^{text}^", markup)
        elif node.tag in ("input", "select"):
            yield _Run(f" {_control_value(node)} ", (*markup, node.tag))
        else:
            if node.tag in _BLOCK_TAGS or node.tag in _HEADING_TAGS:
                yield line_break
                pending.append((None, markup))
            # A style sheet can set elements with a class apart, so each is a value of its own.
            is_distinct = "class" in node.attributes or node.tag not in _FONT_TAGS
            inner = (*markup, node.tag or "", str(node.mem_id) if is_distinct else _style(node))
            children = reversed(list(node.iter(include_text=True)))
            pending += [(child, inner) for child in children]


def _control_value(control: "LexborNode") -> str:
    """Return what a form's field shows."""
    if control.tag == "select":
        options = control.css("option[selected]") or control.css("option")[:1]
        return "; ".join(option.text().strip() for option in options)
    kind = (control.attributes.get("type") or "").lower()
    if kind in ("checkbox", "radio"):
        return "[x]" if "checked" in control.attributes else "[ ]"
    return "" if kind in ("hidden", "password") else control.attributes.get("value") or ""


def _join_runs(runs: list[_Run]) -> str:
    """Join runs of text. Digits in separate elements get a semicolon, as 120 100 is one number."""
    pieces: list[str] = []
    digit_markup: set[tuple[str, ...]] = set()  # This is the markup since a run ended in a digit.
    for run in runs:
        text = run.text.strip(" \t\r\n\f")
        if digit_markup:
            digit_markup.add(run.markup)
        if text[:1].isdigit() and len(digit_markup) > 1:
            pieces.append("\0")
        pieces.append(run.text)
        if text:
            digit_markup = {run.markup} if text[-1].isdigit() else set()
    return re.sub(" ?\0 ?", "; ", _SPACES.sub(" ", "".join(pieces))).strip()
