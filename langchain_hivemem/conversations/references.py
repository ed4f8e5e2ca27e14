"""The short ids by which a model names stored messages.

`m3.7` is message 7 of the thread in row 3, and `s3.7` is the same in a session. A message's own id
takes four times the tokens, or is None.
"""

import re

REFERENCE = re.compile(r"(?P<kind>[ms])(?P<row>\d{1,18})\.(?P<number>\d{1,18})")


def format_reference(conversation: int, number: int) -> str:
    return f"{'m' if conversation > 0 else 's'}{abs(conversation)}.{number}"


def parse_reference(match: re.Match[str]) -> tuple[int, int]:
    """Return the conversation and the message's number, given a match of `REFERENCE`."""
    return int(match["row"]) * (1 if match["kind"] == "m" else -1), int(match["number"])
