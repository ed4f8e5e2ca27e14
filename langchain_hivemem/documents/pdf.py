"""Extract the text of a PDF, page by page."""

from itertools import accumulate

from langchain_hivemem.documents.document import (
    MAX_CHARACTERS,
    Document,
    DocumentError,
    check_size,
    clean_title,
)

_MAX_PAGES = 10_000
_MAX_LISTED_PAGES = 10
# PDFium joins a hyphenated word across lines, and leaves \x02 or \ufffe in place of the hyphen.
_CLEANUP = str.maketrans(
    {"\x02": "", "\ufffe": "", "\r": "", "\0": ""}
    | {"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"}
)


def read_pdf(data: bytes) -> Document:
    """Return a PDF's text, in which a line such as `[Page 3]` starts each page."""
    import pypdfium2  # type: ignore[import-untyped]

    texts, characters = [], 0
    try:
        with pypdfium2.PdfDocument(data) as pdf:
            check_size(len(pdf), _MAX_PAGES, "pages")
            title = clean_title(pdf.get_metadata_value("Title"))
            for page in pdf:
                texts.append(page.get_textpage().get_text_range().translate(_CLEANUP).strip())
                page.close()
                characters += len(texts[-1])
                check_size(characters, MAX_CHARACTERS, "characters")
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise DocumentError("it is locked with a password; get a copy without one") from None
        raise DocumentError("it is damaged, or is not a PDF; get the file again") from None
    if not any(texts):
        count = "1 page" if len(texts) == 1 else f"{len(texts):,} pages"
        raise DocumentError(f"it is a scan or has no text on its {count}; it needs OCR")
    pages = [f"[Page {number}]\n{text}\n\n" for number, text in enumerate(texts, 1)]
    offsets = list(accumulate(map(len, pages[:-1]), initial=0))
    return Document("".join(pages), title, offsets, notes=_blank_page_notes(texts))


def _blank_page_notes(texts: list[str]) -> list[str]:
    numbers = [str(number) for number, text in enumerate(texts, 1) if not text]
    if not numbers:
        return []
    listed = ", ".join(numbers[:_MAX_LISTED_PAGES])
    if len(numbers) > _MAX_LISTED_PAGES:
        listed += f" and {len(numbers) - _MAX_LISTED_PAGES:,} more"
    return [f"Pages with no text, which may be scans: {listed}."]
