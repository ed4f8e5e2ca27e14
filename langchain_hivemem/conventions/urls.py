"""Keeping the passwords in URLs out of messages and logs."""

import re
from urllib.parse import unquote

# The first form reaches to the last "@", because people leave that sign unescaped in passwords.
_PASSWORD = re.compile(r"(://[^:/@]*:)(.*)(?=@)|((?:password|token)\s*=\s*)([^&\s]+)", re.I | re.S)


def redact(url: str) -> str:
    """Return `url` with `***` for its password."""
    return _PASSWORD.sub(lambda found: f"{found[1] or found[3]}***", url)


def redact_message(message: str, url: str) -> str:
    """Return a client library's `message` without any part of the password in `url`."""
    passwords = [found[2] or found[4] or "" for found in _PASSWORD.finditer(url)]
    # A client that misreads the URL quotes pieces of the password as a host, a port or a path.
    pieces = [piece for password in passwords for piece in re.split(r"[@/:?#&=,\s]", password)]
    for secret in sorted({*passwords, *map(unquote, passwords), *pieces} - {""}, key=len)[::-1]:
        message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
    return message
