"""Word documents and PowerPoint presentations."""

import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from langchain_hivemem.documents import office
from langchain_hivemem.tables.schema import TableError
from tests.tables.files import compound_file, docx, pptx, zipped
from tests.tables.reading import cells_of, parse_file

ROWS = [["k", "n"], ["a", 1], ["b", 2]]


def test_a_document_has_its_current_text_with_its_header_and_comments():
    def adjust(document):
        document.sections[0].header.paragraphs[0].text = "Ref 4411"
        paragraph = document.paragraphs[0]
        document.add_comment(paragraph.runs[0], text="Too long?", author="Ann")
        for change in (
            '<w:del {} w:id="1" w:author="a"><w:r><w:delText>30</w:delText></w:r></w:del>',
            '<w:ins {} w:id="2" w:author="a"><w:r><w:t>45</w:t></w:r></w:ins>',
            '<w:r {}><w:t xml:space="preserve"> days AB</w:t><w:noBreakHyphen/><w:t>12</w:t></w:r>',
        ):
            paragraph._p.append(parse_xml(change.format(nsdecls("w"))))

    text = parse_file(docx("Pay in ", ROWS, adjust))[0].text

    assert text.startswith("Ref 4411\n\nPay in 45 days AB-12\n")
    assert "Too long?" in text


def test_a_documents_table_follows_the_rules_of_a_web_page():
    def adjust(document):
        table = document.tables[0]
        table.cell(0, 1).merge(table.cell(0, 2))
        table.cell(2, 0).merge(table.cell(3, 0))
        price = table.cell(2, 1).paragraphs[0]
        price.runs[0].font.strike = True
        price.add_run(" 1")
        price.add_run("00").font.size = 100_000

    rows = [["Path", "Sales", ""], ["", 2023, 2024], [r"C:\a\_b", 120, 2], ["", 3, 4]]

    assert cells_of(parse_file(docx("Offer", rows, adjust))[1][0]) == {
        "Path": [r"C:\a\_b", r"C:\a\_b"],
        "Sales 2023": ["100", "3"],
        "Sales 2024": ["2", "4"],
    }


def test_numbers_with_a_tab_between_them_are_not_joined():
    [table] = parse_file(docx("Offer", [["k", "n"], ["a", "120\t100"]]))[1]

    assert table["n"] == ("VARCHAR", ["120; 100"])


def test_each_slide_is_a_page_with_its_notes_and_tables():
    parsed, [table] = parse_file(pptx("Results", None, ROWS, "Plans"))

    outline = parsed.outline
    assert (outline.title, outline.tables[0].title) == ("Results", "slide 3")
    assert outline.page_at(parsed.text.index("Say more about Plans.")) == 4
    assert table["n"] == ("BIGINT", ["1", "2"])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: docx("Offer", ROWS)[:9000], "damaged, or is not a Word document"),
        (lambda: pptx("Results")[:9000], "damaged, or is not a PowerPoint presentation"),
        (lambda: zipped({"word/document.xml": "not XML"}), "damaged"),
        (lambda: compound_file({"WordDocument": b"junk" * 99}), "damaged"),
        (lambda: compound_file({"EncryptedPackage": b"junk"}), "locked with a password"),
        (lambda: zipped({"word/document.xml": " " * 2_000_001}), "expands to more than 2,000,000"),
    ],
)
def test_an_unreadable_document_is_refused_with_its_cause(monkeypatch, make, cause):
    monkeypatch.setattr(office, "_MAX_XML_BYTES", 2_000_000)

    with pytest.raises(TableError, match=cause) as raised:
        parse_file(make())
    assert cause in raised.value.safe_message


def test_a_row_that_starts_in_a_later_column_keeps_its_values_in_their_columns():
    def adjust(document):
        row = document.tables[0].rows[2]._tr
        row.remove(row.tc_lst[0])
        for setting in ('<w:gridBefore {} w:val="1"/>', "<w:cantSplit {}/>"):
            row.get_or_add_trPr().append(parse_xml(setting.format(nsdecls("w"))))

    _, [table] = parse_file(docx("Text", [*ROWS, ["c", 3]], adjust))

    assert cells_of(table) == {"k": ["a", None, "c"], "n": ["1", "2", "3"]}
