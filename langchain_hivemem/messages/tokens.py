"""Counting the tokens in text, and truncating text to a token budget.

Counts come from tiktoken. They are estimates if its vocabulary cannot be loaded.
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
from langchain_hivemem.utils.concurrency import call_with_timeout, on_fork

if TYPE_CHECKING:
    from tiktoken import Encoding

logger = logging.getLogger(__name__)

# Only runs of spaces or dashes have more characters per token. Text that is full of them is treated
# as too long.
MAX_CHARACTERS_PER_TOKEN = 16

_DEFAULT_VOCABULARY = "o200k_base"
_DOWNLOAD_SECONDS = 3.0
_LOAD_SECONDS = 30.0
_REMEMBERED_COUNTS = 20_000
# tiktoken slows down, and then overflows its stack, on a long run of one kind of character.
_CHUNK_CHARACTERS = 20_000
# Each match is about one token. Assuming four characters per token instead would count only about
# half of the tokens in JSON, and even fewer in Chinese.
_ESTIMATED_TOKEN = re.compile(
    r" ?(?:[A-Z]?[a-z\u00df-\u017f]{1,8}|[A-Z]{1,3})"
    r"|[_.'][a-z]{1,6}"
    r"|[0-9]{1,3}"
    r"| ?[!-/:-@\[-`{-~]{1,3}\n{0,2}"
    r"| ?[\u0370-\u06ff]{1,3}"
    r"|\s{1,16}"
    r"|.",
)

_load_lock = threading.Lock()
# A forked child must not inherit the lock while another thread holds it.
on_fork(
    before=_load_lock.acquire, after_in_parent=_load_lock.release, after_in_child=_load_lock.release
)


def count_tokens(text: str, model: str | None = None) -> int:
    """Count the tokens in `text`. A model that tiktoken does not know is counted as GPT-4o."""
    return text_counter(model)(text)


def text_counter(model: str | None = None) -> Callable[[str], int]:
    """Return a function that counts tokens for one model. It reads the settings only once."""
    is_estimate = settings.get("tokenizer") == "estimate"
    return _remembering_counter(None if is_estimate else _load_vocabulary(_vocabulary_name(model)))


def fits_in_tokens(text: str, tokens: int) -> bool:
    """Return whether `text` has at most `tokens` tokens."""
    if len(text) * (1 if text.isascii() else 4) <= tokens:  # A token is at least one byte.
        return True
    return len(text) <= tokens * MAX_CHARACTERS_PER_TOKEN and count_tokens(text) <= tokens


def truncate_to_tokens(text: str, tokens: int) -> str:
    """Return approximately the longest prefix of `text` that fits in `tokens`."""
    count = text_counter()
    text = text[: max(tokens, 0) * MAX_CHARACTERS_PER_TOKEN]
    while text and (used := count(text)) > tokens:
        text = text[: len(text) * tokens // used]
    return text


@cache
def _remembering_counter(vocabulary: "Encoding | None") -> Callable[[str], int]:
    """Each prompt repeats most of the last one, so counts are kept, without their texts."""
    counts: dict[tuple[int, int], int] = {}

    def count(text: str) -> int:
        key = (hash(text), len(text))
        if (tokens := counts.get(key)) is None:
            if len(counts) >= _REMEMBERED_COUNTS:
                counts.clear()
            tokens = counts[key] = _count(vocabulary, text) if vocabulary else _estimate(text)
        return tokens

    return count


def _estimate(text: str) -> int:
    return _ESTIMATED_TOKEN.subn("", text)[1]


def _count(vocabulary: "Encoding", text: str) -> int:
    # `encode` would raise on text that contains a special token, such as <|endoftext|>.
    if len(text) <= _CHUNK_CHARACTERS:
        return len(vocabulary.encode_ordinary(text))
    return sum(
        _count(vocabulary, text[start : start + _CHUNK_CHARACTERS])
        for start in range(0, len(text), _CHUNK_CHARACTERS)
    )


def _vocabulary_name(model: str | None) -> str:
    from tiktoken.model import encoding_name_for_model

    try:
        name = encoding_name_for_model((model or "").removeprefix("openai:"))
    except KeyError:
        return _DEFAULT_VOCABULARY
    return name if name == "cl100k_base" else _DEFAULT_VOCABULARY


def _load_vocabulary(name: str) -> "Encoding | None":
    with _load_lock:
        return _load_vocabulary_once(name)


@cache
def _load_vocabulary_once(name: str) -> "Encoding | None":
    seconds = _LOAD_SECONDS if _cached_file(name).exists() else _DOWNLOAD_SECONDS
    try:
        # tiktoken downloads with no timeout.
        return call_with_timeout(seconds, partial(_build_vocabulary, name))
    except Exception as error:
        logger.warning(
            "cannot load tiktoken's %s vocabulary (%s), so token counts are estimates; "
            "set HIVEMEM_TOKENIZER=estimate to skip the attempt",
            name,
            type(error).__name__,
        )
        return None


def _build_vocabulary(name: str) -> "Encoding":
    from tiktoken import Encoding
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS  # type: ignore[import-untyped]

    # `get_encoding` holds a process-wide lock, which a stalled download would never release.
    return Encoding(**ENCODING_CONSTRUCTORS[name]())


def _cached_file(name: str) -> Path:
    """Return the path at which tiktoken caches a downloaded vocabulary."""
    folder = os.environ.get("TIKTOKEN_CACHE_DIR") or os.environ.get("DATA_GYM_CACHE_DIR")
    url = f"https://openaipublic.blob.core.windows.net/encodings/{name}.tiktoken"
    key = hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()
    return Path(folder or Path(tempfile.gettempdir(), "data-gym-cache"), key)
