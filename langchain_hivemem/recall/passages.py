"""Splitting a message into the passages that are indexed.

A passage is the unit that is embedded and scored. Most messages are a single passage.
"""

import re
from dataclasses import dataclass
from enum import IntFlag
from hashlib import blake2b

from langchain_hivemem.messages.turns import starts_turn
from langchain_hivemem.recall.records import StoredMessage
from langchain_hivemem.utils.text import split_spans, to_stored

MAX_CHARACTERS = 1_000_000
"""How much of one message is indexed."""

# An embedding model reads a few hundred words at most, and one fact gets lost among that many.
_PASSAGE_CHARACTERS = 600
# Text is split after a line, or else a sentence, or else a word.
_BREAKS = (r"\n", r"[.!?]\s|[。！？]", r"[\s,;，、]")
# When a sentence has to be split, both passages contain the words before the split.
_OVERLAP_CHARACTERS = 80

# A capitalized word after a comma does not count, because it is often the listener's name.
_PARTICULARS = re.compile(r'[\d"“]|[a-z] [A-Z][a-z]')
_TIME_EXPRESSION = re.compile(
    r"\b(?:yesterday|today|tonight|tomorrow|ago|recently|since|(?:19|20)\d\d"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day|(?:week|weekend|month|year)s?"
    r"|(?:last|next|this) (?:night|morning|spring|summer|autumn|fall|winter)"
    r"|january|february|march|april|june|july|august|september|october|november|december)\b",
    re.IGNORECASE,
)


class Trait(IntFlag):
    """The properties of a passage that ranking uses. Their values are stored."""

    HUMAN = 1
    """A person wrote it."""
    QUESTION = 2
    """It ends with a question mark."""
    TIME = 4
    """It mentions a date or a time."""
    PARTICULARS = 8
    """It contains a number, a quotation or a proper name."""


@dataclass(frozen=True)
class MessagePassage:
    """A part of a message's text, with everything that the index stores about it."""

    number: int
    """The message's number in its thread."""
    time: int
    start: int
    stop: int
    text: str
    """The characters from `start` to `stop`, after the speaker's name if there is one."""
    speaker: str
    traits: int
    id_digest: int
    text_digest: int
    """The digest of the whole message's text."""


def split_message(stored: StoredMessage) -> list[MessagePassage]:
    """Return the passages of a message, in order. Together they cover all of its indexed text."""
    message, full_text = stored.message, str(stored.message.text)
    prefix = f"{message.name}: " if message.name else ""
    id_digest, text_digest = digest(message.id), digest(full_text)
    spans = split_spans(
        full_text[:MAX_CHARACTERS], _PASSAGE_CHARACTERS, _BREAKS, _OVERLAP_CHARACTERS
    )
    passages = []
    for start, stop in spans:
        text = full_text[start:stop].strip()
        traits = (
            Trait.HUMAN * starts_turn(message)
            | Trait.QUESTION * text.endswith(("?", "？"))
            | Trait.TIME * bool(_TIME_EXPRESSION.search(text))
            | Trait.PARTICULARS * bool(_PARTICULARS.search(text))
        )
        passage = MessagePassage(
            number=stored.number,
            time=stored.time,
            start=start,
            stop=stop,
            text=prefix + text,
            speaker=message.name or "",
            traits=int(traits),
            id_digest=id_digest,
            text_digest=text_digest,
        )
        passages.append(passage)
    return passages


def digest(text: str | None) -> int:
    """Return a 56-bit hash of a text, or 0 if it is empty or None."""
    return int.from_bytes(blake2b(to_stored(text), digest_size=7).digest()) if text else 0
