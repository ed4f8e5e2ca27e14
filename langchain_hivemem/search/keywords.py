"""Splitting text into search terms.

This is done in Python so that both databases rank the same way, and because none of SQLite's
tokenizers finds a two-character Chinese word. Terms are stored, so changing these rules needs a
migration that reindexes every item.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import Stemmer

from langchain_hivemem.utils.text import normalize

_MAX_TERM_CHARACTERS = 64
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: no space marks where a word or its stem ends.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7a3\U00020000-\U000323af"
)
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # `\w` leaves out their vowel signs.
# A piece is a run of an unspaced script, a word, or a sign: an emoji, or punctuation by itself.
_PIECE = re.compile(
    rf"(?P<unspaced>[{UNSPACED}]+)"
    rf"|(?P<word>(?:[^\W_{UNSPACED}]|[{_INDIC}])+(?:(?:\+\+|#)(?!\w))?)"
    r"|(?P<sign>[\u2600-\u27bf\U0001f300-\U0001faff]|(?<!\S)[!-/:-@\[-`{-~]+(?!\S))"
)
# Accents, the optional vowel signs of Hebrew, Arabic and Syriac, and invisible characters.
# The breve of the Cyrillic short i is kept, because it distinguishes Russian endings.
_IGNORED = re.compile(
    "[\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"
    "\u0610-\u061a\u0640\u064b-\u065f\u0670\u06d6-\u06ed\u0730-\u074a"
    "\xad\u200c\u200d\u2060\ufe00-\ufe0f](?<![\u0418\u0438]\u0306)"
)
# Unicode does not decompose these letters, but people often type their plain forms: Latin letters
# with a stroke or in a ligature, and the Persian forms of two Arabic letters.
_PLAIN_LETTERS = str.maketrans(
    dict(zip("\u0131łŁøØđĐħĦ\u06a9\u06cc", "ilLoOdDhH\u0643\u064a", strict=True))
    | {"æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE"}
)
_NON_ASCII_DIGIT = re.compile(r"[^\D0-9]")
_HAN = "[\u3400-\u9fff\U00020000-\U000323af]"
# A single Han character, except for the most common function words.
_HAN_WORD = re.compile(f"(?![的了是在我你他她它们这那什么吗呢吧和有不一个]){_HAN}")
_HAN_PAIR = re.compile(f"{_HAN}{{2}}")
_ARABIC_CONJUNCTION = re.compile("^[\u0648\u0641](?=\u0627\u0644..)")
# The stemmer is chosen by a word's script. The Latin script does not identify a language, so such
# words are stemmed as English. The other Latin stemmers only find the forms of a query word.
_LANGUAGES = {
    "ARABIC": "arabic",
    "ARMENIAN": "armenian",
    "CYRILLIC": "russian",
    "DEVANAGARI": "hindi",
    "GREEK": "greek",
    "TAMIL": "tamil",
}
_LATIN_LANGUAGES = sorted(
    {"czech", "danish", "dutch", "finnish", "french", "german", "hungarian", "italian"}.union(
        {"polish", "portuguese", "romanian", "spanish", "swedish", "turkish"}
    ).intersection(Stemmer.algorithms())
)
_MIN_ROOT_LENGTH = 4
_MIN_COMPOUND_PART_LENGTH = 6
_MAX_DIGIT_AND_LETTER_RUNS = 4
_DIGIT_BOUNDARY = re.compile(r"(?<=\d)(?=[^\W\d])|(?<=[^\W\d])(?=\d)")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about after all also am an and any are as at be been before being both but by can
        could d did do does doing during each for from had has have having he her here hers him
        his how i if in into is it its just ll m many me might much my no nor not of on or our
        ours re s she should so some such t than that the their theirs them then there these they
        this those to too us ve very was we were what when where which while who whom whose why
        will with would you your yours""",
    )
)


def terms(text: str) -> list[str]:
    """Return the terms under which a text is indexed, in order and including repeats."""
    result: list[str] = []
    for token in text.split():
        is_long = len(token) > _MAX_TERM_CHARACTERS
        result += _token_terms(token) if is_long else _cached_token_terms(token)
    return result


def query_terms(query: str) -> list[str]:
    """Return a query's distinct terms. Stop words and signs count only if it has no others."""
    return list(query_words(query))


def query_words(query: str, *, allow_weak: bool = True) -> dict[str, str]:
    """Return the terms of `query_terms`, each mapped to the word that it was made from.

    Without `allow_weak`, stop words and signs never count.
    """
    significant: dict[str, str] = {}
    weak: dict[str, str] = {}
    for kind, piece in _split_pieces(query):
        if kind == "unspaced":
            # Many Han words are one character. A run of exactly two is treated as one word.
            singles = _HAN_WORD.findall(piece) if not _HAN_PAIR.fullmatch(piece) else []
            significant |= {
                term: term for term in [*(_character_pairs(piece) or [piece]), *singles]
            }
        else:
            is_weak = kind == "sign" or _is_stop_word(piece)
            target = weak if is_weak else significant
            target[_stem(piece)] = piece[:_MAX_TERM_CHARACTERS].casefold()
    return significant or (weak if allow_weak else {})


def root(word: str) -> str | None:
    """Return the prefix that a word shares with its other forms, or None if it is too short."""
    if len(word) < _MIN_ROOT_LENGTH or not word.isalpha():
        return None
    prefixes = (stem for _, stem in _latin_stems(word) if word.startswith(stem))
    return min(prefixes, key=len, default=word)


def is_form(term: str, word: str) -> bool:
    """Return whether a stored term is a form of `word` in some language, or a compound of it."""
    if not term.isalpha():
        return False
    is_compound = len(word) >= _MIN_COMPOUND_PART_LENGTH and term.startswith(word)
    return is_compound or not _latin_stems(word).isdisjoint(_latin_stems(term))


def folded(text: str) -> str:
    """Return text without accents or case, as terms are compared."""
    return _remove_accents(text).casefold()


def _token_terms(token: str) -> tuple[str, ...]:
    result: list[str] = []
    for kind, piece in _split_pieces(token):
        if kind == "unspaced":
            result += [*piece, *_character_pairs(piece)]
            continue
        result.append(_stem(piece))
        if not (piece.isdigit() or (piece.isalpha() and piece.islower())):
            result += map(_stem, _identifier_parts(piece))
    return tuple(result)


_cached_token_terms = lru_cache(maxsize=50_000)(_token_terms)


def _remove_accents(text: str) -> str:
    if text.isascii():
        return text
    bare = _IGNORED.sub("", normalize("NFKD", text)).translate(_PLAIN_LETTERS)
    return normalize("NFC", _NON_ASCII_DIGIT.sub(lambda digit: str(int(digit[0])), bare))


def _split_pieces(text: str) -> Iterator[tuple[str | None, str]]:
    return ((match.lastgroup, match[0]) for match in _PIECE.finditer(_remove_accents(text)))


def _character_pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(len(run) - 1)]


def _identifier_parts(word: str) -> list[str]:
    """Return the parts of an identifier, so that "timeout" finds ReadTimeoutError."""
    runs = _DIGIT_BOUNDARY.split(word, _MAX_DIGIT_AND_LETTER_RUNS)
    if len(runs) > _MAX_DIGIT_AND_LETTER_RUNS:  # It is probably a hash or a key.
        runs = [word]
    subwords = (part for run in (word, *runs) for part in _CAMEL_CASE_BOUNDARY.split(run))
    return [part for part in dict.fromkeys([*runs, *subwords]) if part != word]


def _is_stop_word(word: str) -> bool:
    # In capitals, it is a name or a keyword, such as IT, US or NOT.
    return word.lower() in _STOP_WORDS and not (word.isupper() and len(word) > 1)


def _stem(word: str) -> str:
    if (word := word[:_MAX_TERM_CHARACTERS].casefold()).isdigit():
        return word
    language = _LANGUAGES.get(unicodedata.name(word[0], "").partition(" ")[0], "english")
    if language != "arabic":
        return _snowball(language, word)
    # This stemmer removes one prefix at a time, and misses an article that follows "and" or "so".
    word = _ARABIC_CONJUNCTION.sub("", word)
    while len(stem := _snowball(language, word)) < len(word):
        word = stem
    return stem


@lru_cache(maxsize=5000)
def _latin_stems(word: str) -> frozenset[tuple[str, str]]:
    """Return each language of the Latin script with the word's stem in that language."""
    stems = ((language, _snowball(language, word)) for language in _LATIN_LANGUAGES)
    return frozenset((language, stem) for language, stem in stems if len(stem) >= _MIN_ROOT_LENGTH)


def _snowball(language: str, word: str) -> str:
    # A stemmer must not be shared between threads, and is cheap to create.
    return str(Stemmer.Stemmer(language, 0).stemWord(word)) or word
