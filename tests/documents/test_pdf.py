"""The forms, hyphens and right-to-left text of PDFs."""

import pytest

from tests.tables.files import raw_pdf
from tests.tables.reading import parse_file


def lines_of(content, **options):
    return parse_file(raw_pdf(content, **options))[0].text.strip().splitlines()[1:]


def widget(left, bottom, entries):
    return f"/Subtype /Widget /Rect [{left} {bottom} {left + 40} {bottom + 12}] {entries}"


def test_a_form_has_each_value_beside_its_label():
    content = (
        "(Surname:            Town:) Tj T* (         Married) Tj T* (Country) Tj T* (Notes) Tj"
    )
    options = "/Opt [[(NG) (Nigeria)] [(GH) (Ghana)]]"
    annotations = [
        widget(210, 697, "/FT /Tx /T (f2) /TU (Home town) /V <FEFF004B00F6006C006E>"),
        widget(105, 697, "/FT /Tx /T (f1) /V (Okafor)"),
        widget(50, 683, "/FT /Btn /T (wed) /V /Yes /AS /Yes /AP << /N << /Yes 4 0 R >> >>"),
        widget(105, 669, f"/FT /Ch /Ff 131072 /T (land) /V (NG) {options}"),
        widget(50, 630, "/FT /Tx /Ff 4096 /T (notes) /V (120\\r100)"),
        widget(300, 697, "/FT /Tx /T (empty)"),
        widget(400, 697, "/FT /Tx /T (hidden) /V (x) /F 2"),
    ]

    assert lines_of(content, annotations=annotations) == [
        "Surname: Okafor (field: f1) Town: Köln (field: Home town)",
        "[x] (field: wed) Married",
        "Country Nigeria (field: land)",
        "Notes",
        "120; 100 (field: notes)",
    ]


def test_text_that_is_typed_on_a_page_and_comments_are_read():
    annotations = [
        "/Subtype /FreeText /Rect [105 697 150 709] /Contents (Okafor)",
        "/Subtype /Text /Rect [300 697 320 709] /Contents (Check this)",
    ]

    assert lines_of("(Surname:) Tj", annotations=annotations) == [
        "Surname: Okafor [comment: Check this]"
    ]
    assert lines_of("", annotations=annotations[:1]) == ["Okafor"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Part AB-", "1234 is late", "Part AB-1234 is late"),
        ("Part INV-2024-", "0042 is late", "Part INV-2024-0042 is late"),
        ("Part XK-", "ab is late", "Part XK-ab is late"),
        ("Ask Smith-", "Jones", "Ask Smith-Jones"),
        ("See a.example/my-", "page", "See a.example/my-page"),
        ("A well-known, well-", "known case", "A well-known, well-known case"),
        ("An exam-", "ple, too", "An example, too"),
        ("Refund 20-", "30 more", "Refund 20-\n30 more"),
    ],
)
@pytest.mark.parametrize("has_form", [False, True], ids=["plain", "with a form"])
def test_a_hyphen_at_the_end_of_a_line_is_removed_only_from_a_split_word(
    first, second, expected, has_form
):
    annotations = [widget(50, 100, "/FT /Tx /T (f) /V (x)")] * has_form

    lines = lines_of(f"({first}) Tj T* ({second}) Tj", annotations=annotations)

    assert lines == expected.splitlines() + ["x (field: f)"] * has_form


def test_a_raised_digit_is_not_part_of_the_number_before_it():
    assert lines_of("(It cost 100) Tj /F 6 Tf 4 Ts (1) Tj") == ["It cost 100^1"]


# Each lower-case letter is drawn for an Arabic or Hebrew letter, or for a ligature.
LETTERS = {"k": "خ", "l": "ل", "x": "لا", "y": "\ufefb", "f": "في", "m": "م", "s": "ש", "h": "ח"}


@pytest.mark.parametrize(
    ("drawn", "expected"),
    [
        ("lxk", "خلال"),
        ("lyk", "خلال"),
        ("ml f lxk", "خلال في لم"),
        ("ml %7.5 lxk", "خلال 7.5% لم"),
        (".ml \\(lxk\\) AB-1234 f", "في AB-1234 (خلال) لم."),
        ("hs 2024-03-04 -1,200.50 sh", "חש -1,200.50 2024-03-04 שח"),
        ("THE WORD ml lxk IS USED", "THE WORD خلال لم IS USED"),
    ],
)
def test_right_to_left_text_is_in_reading_order(drawn, expected):
    assert lines_of(f"({drawn}) Tj T* (END) Tj", to_unicode=LETTERS) == [expected, "END"]


def test_text_that_a_reviewer_struck_out_is_marked():
    corners = "/Rect [86 697 104 709] /QuadPoints [86 709 104 709 86 697 104 697]"
    data = raw_pdf(
        "(Price 120 net) Tj T* (Due in May) Tj", annotations=[f"/Subtype /StrikeOut {corners}"]
    )

    assert "Price 120 [struck out: 120] net" in parse_file(data)[0].text
