"""Emails, with their attachments."""

import base64
from email import message_from_bytes, policy

import pytest

from langchain_hivemem.tables.formats import detect_text_type
from langchain_hivemem.tables.schema import TableError
from tests.tables.files import email, outlook_message, pdf, xlsx
from tests.tables.reading import cells_of, parse_file

TEXT = "From: Zoë Roy <zoe@a.example>\nTo: bob@b.example\nSubject: Größen\n\nViele Grüße\n"
CSV = b"k,n\na,1\nb,2\n"
MESSAGES = {
    "base64": email("Viele Grüße"),
    "quoted-printable": email("Viele Grüße", charset="latin-1", encoding="quoted-printable"),
    "8-bit": email("Viele Grüße", charset="latin-1", encoding="8bit"),
    "windows line ends": email("Viele Grüße").replace(b"\n", b"\r\n"),
    "padded headers": email("Viele Grüße").replace(b"base64\n", b"base64 \n"),
    "unknown charset": email("Viele Grüße").replace(b'charset="utf-8"', b'charset="none"'),
    "html": email("Use another program.", html="<p>Viele Grüße</p>"),
    "all in base64": base64.urlsafe_b64encode(email("Viele Grüße")).rstrip(b"="),
    "a mailbox": b"From zoe Mon Jan  1 10:00:00 2024\n" + email("Viele Grüße"),
}


@pytest.mark.parametrize("form", MESSAGES)
def test_an_email_reads_as_its_headers_and_decoded_text(form):
    parsed, _ = parse_file(MESSAGES[form])

    assert (parsed.text, parsed.outline.title) == (TEXT, "Größen")


def test_attachments_are_read_and_their_tables_come_first():
    attachments = {
        "logo.png": b"\x89PNG\r\n\x1a\n\0",
        "sales.csv": CSV,
        "terms.pdf": pdf("Pay in 45 days."),
        "plan.xlsx": xlsx({"Q1": [["k", "m"], ["c", 3]], "Q2": [["k", "m"], ["d", 4]]}),
    }
    html = "<table><tr><th>name<th>phone<tr><td>Zoë<td>12</table>"

    parsed, tables = parse_file(email("Hello", attachments, html=html))

    names = [table.label or table.name for table in parsed.outline.tables]
    assert names == ["sales", "plan Q1", "plan Q2", "data_4"]
    assert cells_of(tables[0])["n"] == ["1", "2"]
    assert "[File terms.pdf]\n[Page 1]\nPay in 45 days." in parsed.text
    assert parsed.outline.notes[0].startswith("Not read: logo.png (it holds image/png")


def test_a_forwarded_message_and_each_message_of_a_mailbox_are_read():
    forward = message_from_bytes(email("See below."), policy=policy.default)
    inner = email("The original.", {"sales.csv": CSV})
    forward.add_attachment(message_from_bytes(inner, policy=policy.default))
    separator = b"From zoe Mon Jan  1 10:00:00 2024\n"

    parsed, [table] = parse_file(separator + bytes(forward) + separator + email("The second."))

    assert all(text in parsed.text for text in ("See below.", "The original.", "The second."))
    assert (parsed.outline.title, table["n"][1]) == ("2 messages", ["1", "2"])


def test_an_email_that_is_cut_off_says_so():
    parsed, _ = parse_file(email("Hello", {"sales.csv": CSV * 99})[:-200])

    assert "cut off" in parsed.outline.notes[0]


def test_an_outlook_message_is_read_with_its_attachment():
    data = outlook_message("Größen", "Viele Grüße", "sales.csv", CSV)

    parsed, [table] = parse_file(data)

    assert "zoe@a.example" in parsed.text
    assert "To: Bob <bob@b.example>\nSubject: Größen\n\nViele Grüße\n" in parsed.text
    assert table["n"] == ("BIGINT", ["1", "2"])
    with pytest.raises(TableError, match="not an Outlook message"):
        parse_file(data[:1500])


@pytest.mark.parametrize(
    "text",
    ["From: Ann\nTo: Bob\nSubject: Lunch\n\nAt noon?\n", "Content-Type: text/plain\n\nHello\n"],
)
def test_other_text_with_headers_is_not_an_email(text):
    assert detect_text_type(text) == "text/plain"


def test_a_message_that_was_decoded_to_a_string_keeps_its_letters():
    assert parse_file(MESSAGES["8-bit"].decode("latin-1").encode())[0].text == TEXT


@pytest.mark.parametrize("header", [b"To: <@>, <a@>", b"Cc: a@", b'Cc: "', b"Message-ID: <>"])
def test_a_malformed_header_does_not_stop_the_reading(header):
    data = header + b"\nSubject: Gr\xfc\xdfe\nMIME-Version: 1.0\n\nHello\n"

    text = parse_file(data)[0].text

    assert "Subject: Grüße\n" in text
    assert text.endswith("\nHello\n")


def test_the_plain_version_is_read_if_the_html_has_no_text():
    assert "Pay by Friday" in parse_file(email("Pay by Friday", html='<img src="cid:a">'))[0].text
