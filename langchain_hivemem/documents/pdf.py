"""A PDF as text, page by page."""

from itertools import accumulate

from langchain_hivemem.documents.document import (
    MAX_CHARACTERS,
    Document,
    DocumentError,
    check_size,
    title_of,
)

_MAX_PAGES = 10_000
# PDFium writes a hyphen at the end of a line as one of the first two, and joins the lines.
_PLAIN = str.maketrans(
    {"\x02": "", "\ufffe": "", "\r": "", "\0": ""}
    | {"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"}
)


def read_pdf(data: bytes) -> Document:
    import pypdfium2  # type: ignore[import-untyped]

    texts, size = [], 0
    try:
        with pypdfium2.PdfDocument(data) as pdf:
            check_size(len(pdf), _MAX_PAGES, "pages")
            title = title_of(pdf.get_metadata_value("Title"))
            for page in pdf:
                texts.append(page.get_textpage().get_text_range().translate(_PLAIN).strip())
                page.close()
                check_size(size := size + len(texts[-1]), MAX_CHARACTERS, "characters")
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise DocumentError("it is locked with a password; get a copy without one") from None
        raise DocumentError("it is damaged, or is not a PDF; get the file again") from None
    if not any(texts):
        count = f"{len(texts):,} page{'s' * (len(texts) != 1)}"
        raise DocumentError(f"it is a scan or has no text on its {count}; it needs OCR")
    pages = [f"[Page {number}]\n{text}\n\n" for number, text in enumerate(texts, 1)]
    offsets = list(accumulate(map(len, pages[:-1]), initial=0))
    blank = [str(number) for number, text in enumerate(texts, 1) if not text]
    listed = ", ".join(blank[:10]) + f" and {len(blank) - 10:,} more" * (len(blank) > 10)
    notes = [f"Pages with no text, which may be scans: {listed}."] if blank else []
    return Document("".join(pages), title, offsets, notes=notes)
