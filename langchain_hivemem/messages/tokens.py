"""Counting the tokens in text, and holding text to a number of them.

Counts come from tiktoken, or are estimates when no vocabulary can be had.
"""

import hashlib
import logging
import os
import re
import tempfile
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from langchain_hivemem import settings
from langchain_hivemem.utils.concurrency import within

if TYPE_CHECKING:
    from tiktoken import Encoding

logger = logging.getLogger(__name__)

_DEFAULT_VOCABULARY = "o200k_base"
_DOWNLOAD_SECONDS = 3.0
_LOAD_SECONDS = 30.0
# tiktoken slows down, and then overflows its stack, on a long run of one kind of character.
_SLICE = 20_000
# Each match is about one token. A flat four characters to a token would count about half of
# the tokens in JSON, and fewer in Chinese.
_PIECE = re.compile(
    r" ?(?:[A-Z]?[a-z\u00df-\u017f]{1,8}|[A-Z]{1,3})"
    r"|[_.'][a-z]{1,6}"
    r"|[0-9]{1,3}"
    r"| ?[!-/:-@\[-`{-~]{1,3}\n{0,2}"
    r"| ?[\u0370-\u06ff]{1,3}"
    r"|\s{1,16}"
    r"|.",
)

_loading = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit the lock while it is held.
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )
# Only runs of blanks or dashes pack more into a token, and text full of those counts as long.
MAX_CHARACTERS_PER_TOKEN = 16


def count_tokens(text: str, model: str | None = None) -> int:
    """Count the tokens in `text`. A model that tiktoken does not know is counted as GPT-4o."""
    return text_counter(model)(text)


def text_counter(model: str | None = None) -> Callable[[str], int]:
    """Return `count_tokens` for one model, with the settings read once."""
    if settings.get("tokenizer") == "estimate":
        return _estimate
    vocabulary = _load(_vocabulary_name(model))
    return _estimate if vocabulary is None else partial(_count, vocabulary)


def _estimate(text: str) -> int:
    return _PIECE.subn("", text)[1]


def _count(vocabulary: "Encoding", text: str) -> int:
    # `encode` would refuse text that mentions a special token, such as <|endoftext|>.
    if len(text) <= _SLICE:
        return len(vocabulary.encode_ordinary(text))
    return sum(_count(vocabulary, text[at : at + _SLICE]) for at in range(0, len(text), _SLICE))


def _vocabulary_name(model: str | None) -> str:
    from tiktoken.model import encoding_name_for_model

    try:
        name = encoding_name_for_model((model or "").removeprefix("openai:"))
    except KeyError:
        return _DEFAULT_VOCABULARY
    return name if name == "cl100k_base" else _DEFAULT_VOCABULARY


def _load(name: str) -> "Encoding | None":
    with _loading:
        return _load_once(name)


@cache
def _load_once(name: str) -> "Encoding | None":
    seconds = _LOAD_SECONDS if _cached_file(name).exists() else _DOWNLOAD_SECONDS
    try:
        return within(
            seconds, partial(_build, name)
        )  # tiktoken downloads with no timeout.
    except Exception as error:
        logger.warning(
            "cannot load tiktoken's %s vocabulary (%s), so token counts are estimates; "
            "set HIVEMEM_TOKENIZER=estimate to skip the attempt",
            name,
            type(error).__name__,
        )
        return None


def _build(name: str) -> "Encoding":
    from tiktoken import Encoding
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS  # type: ignore[import-untyped]

    # Not `get_encoding`: a stalled download would hold its lock against the whole process.
    return Encoding(**ENCODING_CONSTRUCTORS[name]())


def _cached_file(name: str) -> Path:
    """Return where tiktoken keeps a vocabulary that it has downloaded."""
    folder = os.environ.get("TIKTOKEN_CACHE_DIR") or os.environ.get("DATA_GYM_CACHE_DIR")
    url = f"https://openaipublic.blob.core.windows.net/encodings/{name}.tiktoken"
    key = hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()
    return Path(folder or Path(tempfile.gettempdir(), "data-gym-cache"), key)


def fits(text: str, tokens: int) -> bool:
    if len(text) * (1 if text.isascii() else 4) <= tokens:  # A token is at least a byte.
        return True
    return len(text) <= tokens * MAX_CHARACTERS_PER_TOKEN and count_tokens(text) <= tokens


def head(text: str, tokens: int) -> str:
    """Return about the longest start of `text` that fits in `tokens`."""
    count = text_counter()
    text = text[: max(tokens, 0) * MAX_CHARACTERS_PER_TOKEN]
    while text and (spent := count(text)) > tokens:
        text = text[: len(text) * tokens // spent]
    return text
