"""Splitting a message into the passages that are indexed.

A passage is the unit that is scored and shown. Most messages are a single passage. People often
mention a fact in passing, before an unrelated request, so each *statement* in a user's passage is
also embedded by itself.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntFlag
from hashlib import blake2b

from langchain_core.messages import ToolMessage

from langchain_hivemem.messages.turns import HANDLE, spoken_text, starts_turn
from langchain_hivemem.recall.records import StoredMessage
from langchain_hivemem.search import keywords, phrases
from langchain_hivemem.utils.text import split_spans, to_stored

MAX_CHARACTERS = 1_000_000
"""How much of one message is indexed."""
MAX_TOOL_CHARACTERS = 20_000
"""How much of a tool's result is indexed. Results are many, and the next turn embeds them."""

# An embedding model reads a few hundred words at most, and one fact gets lost among that many.
_PASSAGE_CHARACTERS = 600
# Text is split after a line, or else a sentence, or else a word.
_BREAKS = (r"\n", r"[.!?]\s|[。！？]", r"[\s,;，、]")
# When a sentence has to be split, both passages contain the words before the split.
_OVERLAP_CHARACTERS = 80
_MAX_PREVIEW_CHARACTERS = 1500
_MAX_FILLER_CHARACTERS = 80

# A pasted document has many sentences, and few of them are about the user.
_MAX_STATEMENTS = 12
_STATEMENT_MARGIN = 5000
_MAX_STATEMENT_CHARACTERS = 400
# A full stop after an initial or a title such as "Dr." does not end a sentence.
_SENTENCE = re.compile(
    r"\S.*?(?:(?<!\b[A-Z])(?<!\b[A-Z][a-z])\.[\"”)]?(?=\s)|[!?][\"”)]?(?=\s)|[。！？]+|$)",
    re.MULTILINE,
)
_UP_TO_LAST_CLAUSE = re.compile(r".+(?=[,;:–—，；]| - )")
_CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
QUESTION_MARKS = ("?", "？", "؟")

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
    TOOL = 16
    """It is from a tool's result."""
    FILLER = 32
    """It has only words such as "thanks" and "done"."""
    STATEMENT = 64
    """It is one sentence by a person, and not a question."""
    FIRST_PERSON = 128
    """It is a statement with a word such as "I" or "our"."""
    EXCERPT = 256
    """It is a statement inside a longer passage. It has a vector, but no keywords."""
    INTRODUCES = 512
    """It is a statement that ends with a colon or a line break, as one before a quotation does."""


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
    """The message's name or, for a tool's result, the call with its arguments."""
    traits: int
    id_digest: int
    text_digest: int
    """The digest of the whole message's text."""
    terms: Sequence[str] = ()
    """Its keywords, with repeats. An excerpt has none."""


def split_message(stored: StoredMessage) -> list[MessagePassage]:
    """Return the passages of a message in order, followed by the excerpts of its statements."""
    message, full_text = stored.message, str(stored.message.text)
    is_human, is_tool = starts_turn(message), isinstance(message, ToolMessage)
    speaker = stored.tool_call or message.name or ""
    prefix = f"{speaker}: " if speaker else ""
    id_digest, text_digest = digest(message.id), digest(full_text)
    spoken = spoken_text(message)
    skipped = len(full_text) - len(spoken)
    spans = [(skipped + start, skipped + stop) for start, stop in _passage_spans(spoken, is_tool)]
    passages = []
    # A message is found by its passage at 0, so an empty one takes the place of inline reasoning.
    for start, stop in [(0, 0), *spans] if skipped else spans:
        text = full_text[start:stop].strip()
        is_filler = (not stop or len(spoken) <= _MAX_FILLER_CHARACTERS) and _is_filler(text)
        traits = (
            Trait.HUMAN * is_human
            | Trait.TOOL * is_tool
            | Trait.FILLER * is_filler
            | Trait.QUESTION * text.endswith(QUESTION_MARKS)
            | Trait.TIME * bool(_TIME_EXPRESSION.search(text))
            | Trait.PARTICULARS * bool(_PARTICULARS.search(text))
        )
        passage = MessagePassage(
            number=stored.number,
            time=stored.time,
            start=start,
            stop=stop,
            text=prefix + text,
            speaker=speaker,
            traits=int(traits),
            id_digest=id_digest,
            text_digest=text_digest,
            terms=keywords.terms(prefix + text),
        )
        passages.append(passage)
    return _add_statements(passages, full_text[:MAX_CHARACTERS]) if is_human else passages


def _passage_spans(text: str, is_tool: bool) -> Iterator[tuple[int, int]]:
    # The preview of a diverted output stays whole, so that it is never recalled without its handle.
    is_preview = is_tool and len(text) <= _MAX_PREVIEW_CHARACTERS and HANDLE.search(text)
    size = _MAX_PREVIEW_CHARACTERS if is_preview else _PASSAGE_CHARACTERS
    indexed = text[: MAX_TOOL_CHARACTERS if is_tool else MAX_CHARACTERS]
    return split_spans(indexed, size, _BREAKS, _OVERLAP_CHARACTERS)


def _add_statements(passages: list[MessagePassage], text: str) -> list[MessagePassage]:
    """Add an excerpt for each statement of a user's message. A lone statement needs none."""
    statements = []
    for start, stop in statement_spans(text):
        is_first_person = bool(phrases.FIRST_PERSON.search(text[start:stop]))
        traits = Trait.HUMAN | Trait.STATEMENT | Trait.FIRST_PERSON * is_first_person
        if stop - start == len(text.strip()):
            return [replace(passages[0], traits=int(passages[0].traits | traits))]
        if text[stop - 1] in ":：" or text[stop : stop + 2].lstrip(" ").startswith(("\n", "\r")):
            traits |= Trait.INTRODUCES
        excerpt = replace(passages[0], start=start, stop=stop, text=text[start:stop], terms=())
        statements.append(replace(excerpt, traits=int(traits | Trait.EXCERPT)))
    statements.sort(key=lambda statement: not statement.traits & Trait.FIRST_PERSON)
    return passages + statements[:_MAX_STATEMENTS]


def statement_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the sentences that are not questions, filler or code."""
    prose = _CODE_BLOCK.sub(lambda block: "\n" * len(block[0]), text)
    # People write before and after what they paste, so the middle of a long message is skipped.
    head = _SENTENCE.finditer(prose, 0, _STATEMENT_MARGIN)
    tail = _SENTENCE.finditer(prose, max(_STATEMENT_MARGIN, len(prose) - _STATEMENT_MARGIN))
    is_long = len(prose) > 2 * _STATEMENT_MARGIN
    for match in [*list(head)[:-1], *list(tail)[1:]] if is_long else _SENTENCE.finditer(prose):
        sentence = match[0].rstrip()
        if len(sentence) > _MAX_STATEMENT_CHARACTERS:
            continue
        if sentence.endswith(QUESTION_MARKS):
            # A question can open with a statement, as in "I'm vegan, what can I cook?".
            opening = _UP_TO_LAST_CLAUSE.match(sentence)
            sentence = opening[0] if opening and phrases.FIRST_PERSON.search(opening[0]) else ""
        if not _is_filler(sentence):
            yield match.start(), match.start() + len(sentence)


def _is_filler(text: str) -> bool:
    return not (phrases.has_topic(text) or _PARTICULARS.search(text))


def digest(text: str | None) -> int:
    """Return a 56-bit hash of a text, or 0 if it is empty or None."""
    return int.from_bytes(blake2b(to_stored(text), digest_size=7).digest()) if text else 0
