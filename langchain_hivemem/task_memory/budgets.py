"""Holding text to a number of tokens without counting all of a huge one."""

from langchain_hivemem.tokens import count_tokens, text_counter

# Only runs of blanks or dashes pack more into a token, and text full of those counts as long.
MAX_CHARACTERS_PER_TOKEN = 16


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
