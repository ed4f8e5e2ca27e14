"""Extract the text of a PDF, page by page, with the values of its form and its comments."""

import ctypes
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from langchain_hivemem.documents import pdf_lines
from langchain_hivemem.documents.document import (
    LOCKED_MESSAGE,
    MAX_CHARACTERS,
    Document,
    DocumentError,
    check_size,
    clean_title,
    damaged,
    join_pages,
    short_list,
)
from langchain_hivemem.documents.pdf_lines import LINE_END_HYPHEN, Glyph
from langchain_hivemem.utils.text import count_text

_MAX_PAGES = 10_000
_CLEANUP = str.maketrans(
    {"\x02": LINE_END_HYPHEN, "\r": "", "\0": ""}
    | {"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"}
)
_SPLIT_TOKEN = re.compile(rf"(?<!\S)[^\s{LINE_END_HYPHEN}]*+{LINE_END_HYPHEN}\S*+")
_SPLIT_WORD = re.compile(rf"\W*([^\W\d_]+){LINE_END_HYPHEN}([^\W\d_]+)(?:['’]s)?\W*")
_HYPHENATED_WORD = re.compile(r"\b[^\W\d_]++-[^\W\d_]++")
# PDFium does not join the lines when a digit is before the hyphen. `20-` may be a negative amount.
_SPLIT_CODE = re.compile(r"(?<!\S)(?=\S{0,40}[A-Za-z])(\S{1,40}\d-)\n(?=\w)")
_XFA_NOTE = "It is a dynamic XFA form, whose values cannot be read; get a printed copy as a PDF."


def read_pdf(data: bytes) -> Document:
    """Return a PDF's text, in which a line such as `[Page 3]` starts each page."""
    import pypdfium2  # type: ignore[import-untyped]

    texts, characters = [], 0
    try:
        with pypdfium2.PdfDocument(data) as pdf:
            check_size(len(pdf), _MAX_PAGES, "pages")
            title = clean_title(pdf.get_metadata_value("Title"))
            notes = [_XFA_NOTE] if pdf.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL else []
            pdf.init_forms()
            for page in pdf:
                texts.append(_page_text(pypdfium2.raw, page, pdf.formenv))
                page.close()
                characters += len(texts[-1])
                check_size(characters, MAX_CHARACTERS, "characters")
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise DocumentError(LOCKED_MESSAGE) from None
        raise damaged("a PDF") from None
    if not any(texts):
        count = count_text(len(texts), "page")
        raise DocumentError(f"it is a scan or has no text on its {count}; it needs OCR")
    if blank := [number for number, text in enumerate(texts, 1) if not text]:
        notes.append(f"Pages with no text, which may be scans: {short_list(blank)}.")
    text, offsets = join_pages(_resolve_hyphens(texts))
    return Document(text, title, offsets, notes=notes)


def _page_text(pdfium: Any, page: Any, form: Any) -> str:
    text_page = page.get_textpage()
    text: str = text_page.get_text_range()
    annotations = list(_annotations(pdfium, page, text_page, form))
    if annotations or pdf_lines.RIGHT_TO_LEFT.search(text) or _has_raised_digit(text_page, text):
        text = pdf_lines.arrange(list(_glyphs(pdfium, text_page)), annotations)
        # PDFium returns a character beyond U+FFFF as two surrogates.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = text.translate(_CLEANUP).strip()
    return _SPLIT_CODE.sub(r"\1", text) if "-\n" in text else text


def _has_raised_digit(text_page: Any, text: str) -> bool:
    """Return whether a number may end in an exponent or in a footnote's mark."""
    last = text_page.count_chars() - 1
    for number in re.finditer(r"\d{2,}", text):
        first, final = (
            text_page.get_charbox(min(index, last), loose=True)[1]
            for index in (number.start(), number.end() - 1)
        )
        if final > first + 1:
            return True
    return False


def _resolve_hyphens(texts: list[str]) -> list[str]:
    """Remove a hyphen at a line's end if it splits a word. Keep it in a code, a name or a URL."""
    if not any(LINE_END_HYPHEN in text for text in texts):
        return texts
    hyphenated = {word.lower() for text in texts for word in _HYPHENATED_WORD.findall(text)}

    def resolve(token: re.Match[str]) -> str:
        word = _SPLIT_WORD.fullmatch(token[0])
        is_word = word and word[1][-1].islower() and word[2].islower()
        is_compound = word and f"{word[1]}-{word[2]}".lower() in hyphenated
        return token[0].replace(LINE_END_HYPHEN, "" if is_word and not is_compound else "-")

    return [_SPLIT_TOKEN.sub(resolve, text) for text in texts]


def _glyphs(pdfium: Any, text_page: Any) -> Iterator[Glyph]:
    x, y = ctypes.c_double(), ctypes.c_double()
    for index in range(text_page.count_chars()):
        code = pdfium.FPDFText_GetUnicode(text_page, index)
        pdfium.FPDFText_GetCharOrigin(text_page, index, x, y)
        ink_left, _, ink_right, _ = text_page.get_charbox(index)
        angle = pdfium.FPDFText_GetCharAngle(text_page, index)
        left, bottom, right, top = text_page.get_charbox(index, loose=True)
        text, center = chr(code) if code < 0x110000 else "\ufffd", (ink_left + ink_right) / 2
        yield Glyph(text, left, bottom, right, top, x.value, center, not 0.5 < angle < 5.8)


def _annotations(pdfium: Any, page: Any, text_page: Any, form: Any) -> Iterator[Glyph]:
    """Yield what people have entered on a page, which is not part of its text."""
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        try:
            if pdfium.FPDFAnnot_GetFlags(annotation) & pdfium.FPDF_ANNOT_FLAG_HIDDEN:
                continue
            text = _annotation_text(pdfium, annotation, form)
            is_strike = pdfium.FPDFAnnot_GetSubtype(annotation) == pdfium.FPDF_ANNOT_STRIKEOUT
            if is_strike:
                text = f"[struck out: {_marked_text(pdfium, annotation, text_page)}] {text}".strip()
            if text:
                box = pdfium.FS_RECTF()
                pdfium.FPDFAnnot_GetRect(annotation, box)
                left, right = sorted([box.left, box.right])
                bottom, top = sorted([box.bottom, box.top])
                left = right if is_strike else left  # The mark follows the text that it covers.
                yield Glyph(text, left, bottom, right, top, origin=left, center=left)
        finally:
            pdfium.FPDFPage_CloseAnnot(annotation)


def _marked_text(pdfium: Any, annotation: Any, text_page: Any) -> str:
    """Return the text that an annotation covers. It has one quadrilateral for each line."""
    lines, quad = [], pdfium.FS_QUADPOINTSF()
    for index in range(pdfium.FPDFAnnot_CountAttachmentPoints(annotation)):
        pdfium.FPDFAnnot_GetAttachmentPoints(annotation, index, quad)
        xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
        margin = (max(ys) - min(ys)) / 4  # It may touch the lines above and below.
        lines.append(
            text_page.get_text_bounded(min(xs), min(ys) + margin, max(xs), max(ys) - margin)
        )
    return " ".join(" ".join(lines).split())


def _annotation_text(pdfium: Any, annotation: Any, form: Any) -> str:
    def entry(key: bytes) -> str:
        return _string(pdfium, partial(pdfium.FPDFAnnot_GetStringValue, annotation, key))

    def field(getter: Callable[..., int], *arguments: int) -> str:
        return _string(pdfium, partial(getter, form, annotation, *arguments)) if form else ""

    subtype = pdfium.FPDFAnnot_GetSubtype(annotation)
    if subtype in (pdfium.FPDF_ANNOT_LINK, pdfium.FPDF_ANNOT_POPUP):
        return ""
    if subtype != pdfium.FPDF_ANNOT_WIDGET:
        text = entry(b"Contents")
        # People type on a form that has no fields with free text.
        return text if subtype == pdfium.FPDF_ANNOT_FREETEXT or not text else f"[comment: {text}]"
    kind = pdfium.FPDFAnnot_GetFormFieldType(form, annotation) if form else None
    if kind in (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON):
        value = "[x]" if pdfium.FPDFAnnot_IsChecked(form, annotation) else "[ ]"
        if kind == pdfium.FPDF_FORMFIELD_RADIOBUTTON:
            value += f" {field(pdfium.FPDFAnnot_GetFormFieldExportValue)}"
    else:
        # A list stores a code, and shows the label of each option that is selected.
        options = range(pdfium.FPDFAnnot_GetOptionCount(form, annotation) if form else 0)
        labels = [
            field(pdfium.FPDFAnnot_GetOptionLabel, option)
            for option in options
            if pdfium.FPDFAnnot_IsOptionSelected(form, annotation, option)
        ]
        value = "; ".join(labels) or field(pdfium.FPDFAnnot_GetFormFieldValue) or entry(b"V")
    name = (
        field(pdfium.FPDFAnnot_GetFormFieldAlternateName)
        or field(pdfium.FPDFAnnot_GetFormFieldName)
        or entry(b"T")
    )
    return value and f"{value} (field: {name})"


def _string(pdfium: Any, getter: Callable[[Any, int], int]) -> str:
    """Call one of PDFium's functions that fill a buffer with UTF-16. Return a single line."""
    buffer = ctypes.create_string_buffer(size := getter(None, 0))
    getter(ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), size)
    lines = buffer.raw[:-2].decode("utf-16-le", "replace").splitlines()
    return "; ".join(filter(None, map(str.strip, lines)))
