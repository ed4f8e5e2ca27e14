"""Build small workbooks and PDFs, with different libraries from the ones that read them."""

import io
from datetime import date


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
