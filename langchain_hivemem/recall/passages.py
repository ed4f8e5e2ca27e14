"""What is indexed of a message: its text in passages, if a person or the model said it."""

import re
from dataclasses import dataclass
from enum import IntFlag
from hashlib import blake2b

from langchain_hivemem.messages.turns import starts_turn
from langchain_hivemem.recall.records import StoredMessage
from langchain_hivemem.utils.text import to_stored

MAX_CHARACTERS = 1_000_000
"""How much of one message is indexed."""

# An embedding model reads a few hundred words at most, and blurs one fact among that many.
_LONGEST, _OVERLAP = 600, 80
_BREAKS = tuple(map(re.compile, (r"(?s).*\n", r"(?s).*(?:[.!?]\s|[。！？])", r"(?s).*[\s,;，、]")))
# A capital after a comma is often just the name of who is spoken to.
_PARTICULARS = re.compile(r'[\d"“]|[a-z] [A-Z][a-z]')
_TIME = re.compile(
    r"\b(?:yesterday|today|tonight|tomorrow|ago|recently|since|(?:19|20)\d\d"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day|(?:week|weekend|month|year)s?"
    r"|(?:last|next|this) (?:night|morning|spring|summer|autumn|fall|winter)"
    r"|january|february|march|april|june|july|august|september|october|november|december)\b",
    re.IGNORECASE,
)


class Trait(IntFlag):
    HUMAN = 1
    QUESTION = 2
    """It ends by asking something."""
    TIME = 4
    """It says when."""
    PARTICULARS = 8
    """It holds a number, a quotation or a proper name."""


@dataclass(frozen=True)
class MessagePassage:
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


def passages_of(stored: StoredMessage) -> list[MessagePassage]:
    message, whole = stored.message, str(stored.message.text)
    prefix = f"{message.name}: " if message.name else ""
    id_digest, text_digest = digest(message.id), digest(whole)
    passages = []
    for start, stop in spans(whole[:MAX_CHARACTERS]):
        text = whole[start:stop].strip()
        traits = (
            Trait.HUMAN * starts_turn(message)
            | Trait.QUESTION * text.endswith(("?", "？"))
            | Trait.TIME * bool(_TIME.search(text))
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


def spans(text: str) -> list[tuple[int, int]]:
    """Cut text at lines or sentences. A cut inside a sentence is covered from both sides."""
    found, start = [], 0
    while len(text) - start > _LONGEST:
        window = (start + _LONGEST // 2, start + _LONGEST)
        line, sentence, word = (pattern.match(text, *window) for pattern in _BREAKS)
        cut = line or sentence or word
        stop = cut.end() if cut else window[1]
        found.append((start, stop))
        if line or sentence:
            start = stop
        else:
            earlier = _BREAKS[-1].match(text, stop - 2 * _OVERLAP, stop - _OVERLAP)
            start = earlier.end() if earlier else stop - _OVERLAP
    return [*found, (start, len(text))]


def digest(text: str | None) -> int:
    """Return a number that stands for a text, or 0 for none."""
    return int.from_bytes(blake2b(to_stored(text), digest_size=7).digest()) if text else 0
