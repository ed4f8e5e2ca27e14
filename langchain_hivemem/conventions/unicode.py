"""Unicode normalization in linear time."""

import re
import unicodedata
from typing import Literal

# Python sorts each run of combining marks in quadratic time, and holds the GIL meanwhile. A mark is
# never a word character, but the two halfwidth sound marks decompose into marks.
_LONG_RUN = re.compile(r"((?:[^\w\x00-\u02ff]|[\uff9e\uff9f]){64})")


def normalize(form: Literal["NFC", "NFD", "NFKC", "NFKD"], text: str) -> str:
    """As `unicodedata.normalize`, but a run of marks that no language has is sorted in pieces."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize(form, piece) for piece in _LONG_RUN.split(text))
