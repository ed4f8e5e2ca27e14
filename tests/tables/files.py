"""Build small files of each format, with different libraries from the ones that read them."""

import io
import struct
import zipfile
from datetime import date
from email.message import EmailMessage


def xlsx(sheets, adjust=lambda book: None):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    adjust(book)
    book.save(file := io.BytesIO())
    return file.getvalue()


def xls(sheets):
    import xlwt

    book, date_style = xlwt.Workbook(), xlwt.easyxf(num_format_str="DD/MM/YY")
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        for row_number, row in enumerate(rows):
            for column, value in enumerate(row):
                style = date_style if isinstance(value, date) else xlwt.Style.default_style
                sheet.write(row_number, column, value, style)
    book.save(file := io.BytesIO())
    return file.getvalue()


def ods(sheets):
    from odf import opendocument, table, text

    book = opendocument.OpenDocumentSpreadsheet()
    for name, rows in sheets.items():
        book.spreadsheet.addElement(sheet := table.Table(name=name))
        for row in rows:
            sheet.addElement(cells := table.TableRow())
            for value in row or [None]:
                if isinstance(value, date):
                    cell = table.TableCell(valuetype="date", datevalue=value.isoformat())
                elif isinstance(value, int | float):
                    cell = table.TableCell(valuetype="float", value=value)
                else:
                    cell = table.TableCell(valuetype="string") if value else table.TableCell()
                    cell.addElement(text.P(text=value or ""))
                cells.addElement(cell)
    book.write(file := io.BytesIO())
    return file.getvalue()


def pdf(*pages, password=None):
    from fpdf import FPDF

    document = FPDF()
    document.set_title("Annual report")
    document.set_font("helvetica")
    if password:
        document.set_encryption(owner_password="owner", user_password=password)
    for text in pages:
        document.add_page()
        document.multi_cell(0, text=text)
    return bytes(document.output())


def raw_pdf(content, *, annotations=(), to_unicode=None):
    """Return a page that `content` draws in Courier, whose characters are 6 points wide.

    `to_unicode` maps the characters in `content` to the text that they stand for.
    """

    def stream(text):
        return f"<< /Length {len(text)} >>\nstream\n{text}\nendstream"

    pairs = [
        f"<{ord(code):02x}> <{text.encode('utf-16-be').hex()}>"
        for code, text in (to_unicode or {}).items()
    ]
    references = " ".join(f"{7 + number} 0 R" for number in range(len(annotations)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R /AcroForm << /Fields [{references}] >> >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Contents 4 0 R"
        f" /Resources << /Font << /F 5 0 R >> >> /Annots [{references}] >>",
        stream(f"BT /F 10 Tf 14 TL 50 700 Td {content} ET"),
        f"<< /Type /Font /Subtype /Type1 /BaseFont /Courier {'/ToUnicode 6 0 R' * bool(pairs)} >>",
        stream(f"begincmap {len(pairs)} beginbfchar {' '.join(pairs)} endbfchar endcmap"),
        *(f"<< /Type /Annot {annotation} >>" for annotation in annotations),
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode("latin-1")


def fill_table(table, rows):
    for row_number, row in enumerate(rows):
        for column, value in enumerate(row):
            table.cell(row_number, column).text = str(value)
    return table


def docx(text, rows, adjust=lambda document: None):
    import docx

    document = docx.Document()
    document.add_paragraph(text)
    fill_table(document.add_table(len(rows), len(rows[0])), rows)
    adjust(document)
    document.save(file := io.BytesIO())
    return file.getvalue()


def pptx(*slides):
    """Return a presentation. A slide is its title, its table's rows, or None if it is blank."""
    import pptx

    deck = pptx.Presentation()
    for content in slides:
        slide = deck.slides.add_slide(deck.slide_layouts[5 if isinstance(content, str) else 6])
        if isinstance(content, str):
            slide.shapes.title.text = content
            slide.notes_slide.notes_text_frame.text = f"Say more about {content}."
        elif content:
            shape = slide.shapes.add_table(len(content), len(content[0]), 0, 0, 10**6, 10**6)
            fill_table(shape.table, content)
    deck.save(file := io.BytesIO())
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def email(text, attachments=(), *, html=None, charset="utf-8", encoding="base64"):
    message = EmailMessage()
    message["Received"] = "from relay.example by mx.example"
    message["From"], message["To"] = "Zoë Roy <zoe@a.example>", "bob@b.example"
    message["Subject"] = "Größen"
    message.set_content(text, charset=charset, cte=encoding)
    if html:
        message.add_alternative(html, subtype="html")
    for name, data in dict(attachments).items():
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return bytes(message)


def compound_file(tree):
    """Return an OLE file, the container of old Office files. A dict is a storage of streams."""
    end, none = 0xFFFFFFFE, 0xFFFFFFFF
    entries, small_data, small_chain = [], bytearray(), []

    def add(name, value):
        index, entry = len(entries), {"name": name, "child": none, "next": none, "size": 0}
        entries.append(entry | {"kind": 1 if isinstance(value, dict) else 2, "start": end})
        if isinstance(value, dict):
            for child in [add(*item) for item in value.items()]:
                entries[child]["next"], entries[index]["child"] = entries[index]["child"], child
        elif value:
            assert len(value) < 4096  # A larger stream is stored in another way.
            count, start = -(-len(value) // 64), len(small_chain)
            entries[index] |= {"start": start, "size": len(value)}
            small_chain.extend([*range(start + 1, start + count), end])
            small_data.extend(value.ljust(count * 64, b"\0"))
        return index

    def sectors(size):
        return -(-size // 512)

    add("Root Entry", tree)
    counts = [sectors(128 * len(entries)), sectors(4 * len(small_chain)), sectors(len(small_data))]
    starts = [1 + sum(counts[:position]) for position in range(3)]
    entries[0] |= {"kind": 5, "start": starts[2], "size": len(small_data)}
    chain = [0xFFFFFFFD]
    for start, count in zip(starts, counts, strict=True):
        chain += [*range(start + 1, start + count), end]
    directory = b"".join(
        struct.pack(
            "<64sHBBIII36xIQ",
            *(entry["name"].encode("utf-16-le"), 2 * len(entry["name"]) + 2, entry["kind"], 1),
            *(none, entry["next"], entry["child"], entry["start"], entry["size"]),
        )
        for entry in entries
    )
    header = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + struct.pack(
        "<16x5H10x9I", 62, 3, 0xFFFE, 9, 6, 1, 1, 0, 4096, starts[1], counts[1], end, 0, 0
    )
    parts = [
        (header, b"\xff"),
        (struct.pack(f"<{len(chain)}I", *chain), b"\xff"),
        (directory, b"\0"),
        (struct.pack(f"<{len(small_chain)}I", *small_chain), b"\xff"),
        (bytes(small_data), b"\0"),
    ]
    return b"".join(part.ljust(512 * sectors(len(part)), fill) for part, fill in parts)


def outlook_message(subject, body, name, attachment):
    def properties(header, values, numbers=()):
        """Return the streams of the text or bytes that have these property ids."""
        streams, table = {}, header
        for key, value in values.items():
            tag = key << 16 | (0x1F if isinstance(value, str) else 0x102)
            data = value.encode("utf-16-le") if isinstance(value, str) else value
            streams[f"__substg1.0_{tag:08X}"] = data
            table += struct.pack("<IIQ", tag, 6, len(data))
        table += b"".join(struct.pack("<IIQ", key << 16 | 3, 6, number) for key, number in numbers)
        return streams | {"__properties_version1.0": table}

    texts = {0x1A: "IPM.Note", 0x37: subject, 0x1000: body, 0xC1A: "Zoe", 0xC1F: "zoe@a.example"}
    return compound_file(
        properties(struct.pack("<8x4I8x", 1, 1, 1, 1), texts)
        | {
            "__recip_version1.0_#00000000": properties(
                bytes(8), {0x3001: "Bob", 0x3003: "bob@b.example"}
            ),
            "__attach_version1.0_#00000000": properties(
                bytes(8), {0x3707: name, 0x3701: attachment}, [(0x3705, 1)]
            ),
        }
    )
