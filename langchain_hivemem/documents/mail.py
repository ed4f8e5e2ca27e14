"""Read an email's headers, text and attachments, from a MIME message, a mailbox or Outlook."""

import base64
import binascii
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from langchain_hivemem.documents.document import Document, File, clean_title, damaged
from langchain_hivemem.utils.text import decode

if TYPE_CHECKING:
    from email.message import EmailMessage

_FIRST_HEADERS = ["from", "to", "cc", "date", "subject"]
_TRANSPORT_HEADER = re.compile(
    r"x-|arc-|dkim-|content-|received|authentication-|mime-|return-path|delivered-to|list-"
    r"|thread-index|references|accept-language",
    re.IGNORECASE,
)
_HEADER_BLOCK = re.compile(rb"(?:From [^\n]*\n)?(?:[\w-]++:[^\n]*+\n(?:[ \t][^\n]*+\n)*+)++")
# A tool's own listing of a message has a sender too, but none of these.
_MIME_HEADER = re.compile(
    rb"^(?:mime-version|content-type|content-transfer-encoding|received|message-id):", re.I | re.M
)
_MESSAGE_HEADER = re.compile(rb"^(?:from|subject):", re.IGNORECASE | re.MULTILINE)
_MAILBOX_SEPARATOR = re.compile(rb"^From \S+ [^\n]*\d\d:\d\d[^\n]*\n(?=[\w-]+:)", re.MULTILINE)
_BASE64 = re.compile(rb"[\w+/=\r\n-]{40,}")
_IMAGE = re.compile(r"!\[[^\[\]]*\]\([^()]*\)")
_SAMPLE_BYTES = 50_000


def starts_as_email(data: bytes) -> bool:
    """Return whether bytes start with the headers of a MIME message."""
    block = _HEADER_BLOCK.match(_unwrap(data[:_SAMPLE_BYTES]))
    return bool(block and _MIME_HEADER.search(block[0]) and _MESSAGE_HEADER.search(block[0]))


def _unwrap(data: bytes) -> bytes:
    """Decode a message that is base64 as a whole, which is how Gmail's API returns it."""
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not _BASE64.fullmatch(data[:_SAMPLE_BYTES]):
        return data
    try:
        return base64.urlsafe_b64decode(data + b"==")
    except binascii.Error:
        return data


def read_email(data: bytes) -> Document:
    """Read a MIME message, or all the messages of a mailbox."""
    sources = filter(None, _MAILBOX_SEPARATOR.split(data)) if data.startswith(b"From ") else [data]
    messages = [_read_message(_unwrap(source)) for source in sources]
    if len(messages) == 1:
        return messages[0]
    return replace(_join(messages), title=f"{len(messages):,} messages")


def _read_message(data: bytes) -> Document:
    from email import message_from_bytes, policy

    def parse_header(name: str, value: str) -> Any:
        # A stray byte or a malformed address makes Python's parser raise many kinds of error.
        with suppress(UnicodeEncodeError):
            decoded = decode(value.encode("ascii", "surrogateescape"))
            value = decoded.text if decoded else value
        try:
            return policy.default.header_factory(name, value)
        except Exception:
            return policy.default.header_factory("unstructured", value)

    message = message_from_bytes(data, policy=policy.default.clone(header_factory=parse_header))
    names = [name for name in dict.fromkeys(message) if not _TRANSPORT_HEADER.match(name)]
    rank = {name: position for position, name in enumerate(_FIRST_HEADERS)}
    names.sort(key=lambda name: rank.get(name.lower(), len(rank)))
    headers = [(name, ", ".join(map(str, message.get_all(name, [])))) for name in names]
    email = _assemble(headers, list(_read_parts(message)))
    defects = {type(defect).__name__ for part in message.walk() for defect in part.defects}
    if defects & {"CloseBoundaryNotFoundDefect", "InvalidBase64LengthDefect"}:
        return replace(email, notes=["The email is cut off, so its last part may be incomplete."])
    return email


def _read_parts(part: "EmailMessage") -> Iterator[Document]:
    """Yield the text and the attachments of a part of a message."""
    media_type, name = part.get_content_type(), part.get_filename()
    if media_type == "multipart/alternative":
        # The versions say the same, and the last is the richest. An invitation is not a version.
        versions = [cast("EmailMessage", version) for version in part.iter_parts()]
        invitations = [item for item in versions if item.get_content_type() == "text/calendar"]
        bodies = [version for version in versions if version not in invitations]
        pieces: list[Document] = []
        while bodies and not any(re.search(r"\w", _IMAGE.sub("", item.text)) for item in pieces):
            pieces += _read_parts(bodies.pop())  # A version may be empty, or only an image.
        yield from pieces
        for invitation in invitations:
            yield from _read_parts(invitation)
    elif part.get_content_maintype() == "multipart" and part.is_multipart():
        for child in part.iter_parts():
            yield from _read_parts(cast("EmailMessage", child))
    elif part.is_multipart():  # It is a forwarded message, or a report on a delivery.
        data = b"".join(map(bytes, cast("list[EmailMessage]", part.get_payload())))
        yield Document("", files=[File(name or "message", data, media_type)])
    else:
        if encoding := part["Content-Transfer-Encoding"]:
            # Python does not decode the part if a space follows the encoding's name.
            part.replace_header("Content-Transfer-Encoding", encoding.strip())
        data, charset = cast(bytes, part.get_payload(decode=True)), part.get_content_charset()
        # A message that a tool returns as a string is stored as UTF-8, whatever its parts declare.
        is_raw = str(encoding).strip().lower() not in ("base64", "quoted-printable")
        if is_raw and not data.isascii() and decode(data, "utf-8"):
            charset = "utf-8"
        is_body = media_type in ("text/plain", "text/html") and not (name or part.is_attachment())
        if is_body and (decoded := decode(data, charset) or decode(data)):
            yield _read_body(decoded.text, is_html=media_type == "text/html")
        else:
            yield Document("", files=[File(name or "attachment", data, media_type, charset)])


def read_outlook_message(data: bytes) -> Document:
    """Read a .msg file."""
    from oxmsg import Message

    try:
        message = Message.load(io.BytesIO(data))
        recipients = [f"{person.name} <{person.email_address}>" for person in message.recipients]
        headers = {
            "From": message.sender,
            "To": ", ".join(recipients),
            "Date": message.sent_date,
            "Subject": message.subject,
        }
        body = _read_body(message.html_body or message.body or "", is_html=bool(message.html_body))
        files = [
            File(attachment.file_name or "attachment", attachment.file_bytes or b"")
            for attachment in message.attachments
        ]
    except MemoryError:
        raise
    except Exception:  # The library has no error class of its own.
        raise damaged("an Outlook message") from None
    given = [(name, str(value)) for name, value in headers.items() if value]
    return _assemble(given, [replace(body, files=files)])


def _read_body(text: str, *, is_html: bool) -> Document:
    from langchain_hivemem.documents.html import read_html

    if is_html:
        return replace(read_html(text), notes=[])
    return Document(text.replace("\r\n", "\n").strip() + "\n")


def _assemble(headers: Iterable[tuple[str, str]], parts: list[Document]) -> Document:
    values = {name: " ".join(value.split()) for name, value in headers}
    subject = next((value for name, value in values.items() if name.lower() == "subject"), None)
    heading = Document("".join(f"{name}: {value}\n" for name, value in values.items()))
    return replace(_join([heading, *parts]), title=clean_title(subject))


def _join(parts: list[Document]) -> Document:
    return Document(
        "\n".join(part.text for part in parts if part.text),
        sheets=[sheet for part in parts for sheet in part.sheets],
        notes=[note for part in parts for note in part.notes],
        files=[file for part in parts for file in part.files],
    )
