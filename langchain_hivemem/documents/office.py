"""Convert Word and PowerPoint files to HTML, and read that as a web page is read."""

import io
import json
import re
import zipfile
from dataclasses import replace

from langchain_hivemem.documents.archives import open_package, reading_archive
from langchain_hivemem.documents.document import (
    LOCKED_MESSAGE,
    Document,
    DocumentError,
    OfficeFormat,
    clean_title,
    damaged,
    join_pages,
    short_list,
)
from langchain_hivemem.documents.html import read_html

# The library holds about ten times this much in memory.
_MAX_XML_BYTES = 100_000_000
# The spans only set fonts, and Word starts a new one anywhere, even inside a number.
_SPAN = re.compile(r"</?span\b[^>]*>")
# HTML would turn the tab into a space, and 120 100 is one number.
_TAB_BETWEEN_DIGITS = re.compile(r"(?<=\d) *\t\s*(?=\d)")
_SKIPPED_CELLS = re.compile(
    rb'<w:gridBefore w:val="([1-9]\d?)"(?:[^<]*+<(?!/w:trPr>|w:gridBefore))*+[^<]*+</w:trPr>'
)
# A web page's header, footer and side notes are navigation, but a document's are content.
_REPLACEMENTS = {
    '<aside class="speaker-notes">': "<div><p>Speaker notes:</p>",
    **{f"<{tag}>": "<div>" for tag in ("header", "footer", "aside")},
    **{f"</{tag}>": "</div>" for tag in ("header", "footer", "aside")},
    "<p></p>": "",
    "\u2011": "-",  # A search for a code would miss its non-breaking hyphen.
}


def read_office(data: bytes, extension: OfficeFormat) -> Document:
    """Return a document's text as Markdown, and its tables. Each slide is a page."""
    import office_oxide

    is_word = extension.startswith("doc")
    kind = "a Word document" if is_word else "a PowerPoint presentation"
    if extension.endswith("x"):
        package = open_package(data, kind, _MAX_XML_BYTES)
        with reading_archive(kind):
            data = _with_skipped_cells(package) or data
    try:
        with office_oxide.Document.from_bytes(data, extension) as source:
            html = _SPAN.sub("", source.to_html())
            slides = [] if is_word else json.loads(source.to_ir_json())["sections"]
    except office_oxide.OfficeOxideError as error:
        is_locked = re.search("encrypt|password", str(error), re.IGNORECASE)
        raise (DocumentError(LOCKED_MESSAGE) if is_locked else damaged(kind)) from None
    html = _TAB_BETWEEN_DIGITS.sub("<br>", html)
    for old, new in _REPLACEMENTS.items():
        html = html.replace(old, new)
    # The HTML has a rule between slides, and leaves out the slides that are empty.
    parts = html.split("<hr />")
    numbers = [
        number
        for number, slide in enumerate(slides)
        if len(parts) == len(slides) or any(map(slide.get, ("title", "elements", "speaker_notes")))
    ]
    if len(numbers) != len(parts):
        document = read_html(html)
        if not document.text.strip():
            raise DocumentError("it has no text; if it holds scans, they need OCR")
        return document
    pages = {number: read_html(part) for number, part in zip(numbers, parts, strict=True)}
    texts = [pages[number].text.strip() if number in pages else "" for number in range(len(slides))]
    text, offsets = join_pages(texts)
    sheets = [
        replace(sheet, title=", ".join(filter(None, [f"slide {number + 1}", sheet.title])))
        for number, page in pages.items()
        for sheet in page.sheets
    ]
    hidden = [number for number, slide in enumerate(slides, 1) if slide.get("hidden")]
    notes = [f"Hidden slides, which are included: {short_list(hidden)}."] if hidden else []
    return Document(text, clean_title(slides[0].get("title")), offsets, sheets, notes)


def _with_skipped_cells(package: zipfile.ZipFile) -> bytes | None:
    """Return a copy with an empty cell for each column that a Word row skips, or None if none does.

    The library ignores that a row starts in a later column, which would move its values left.
    """
    main = next((name for name in package.namelist() if name.startswith("word/document")), None)
    xml, count = _SKIPPED_CELLS.subn(
        lambda row: row[0] + b"<w:tc><w:p/></w:tc>" * int(row[1]),
        package.read(main) if main else b"",
    )
    if not count:
        return None
    with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name in dict.fromkeys(package.namelist()):
            content = b"" if "/media/" in name else xml if name == main else package.read(name)
            copy.writestr(name, content)
    return file.getvalue()
