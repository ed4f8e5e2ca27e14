"""What an image costs, by each provider's published formula."""

import re
from math import ceil

# An image that is given by URL is never fetched, so its size is a guess.
USUAL_SIZE = (1024, 1024)

# Gemini 3 spends this on an image of any size, at its default resolution.
_GEMINI_TOKENS = 1120
_CLAUDE_MOST_TOKENS = 4784
# OpenAI's models that count 32-pixel patches: the most patches, and the tokens for each.
_PATCH_MODELS = [
    (re.compile(r"gpt-4\.1-nano"), 1536, 2.46),
    (re.compile(r"o4-mini|gpt-5-(?:mini|nano)"), 1536, 1.72),
    (re.compile(r"gpt-4\.1-mini"), 6144, 1.62),
    (re.compile(r"gpt-5\.[23]"), 6144, 1.2),
    (re.compile(r"gpt-5\.4"), 2500, 1.2),
    (re.compile(r"gpt-5\.5"), 10_000, 1.2),
    (re.compile(r"gpt-5\.[6-9]|gpt-[6-9]"), 30_000, 1.2),
]


def image_tokens(width: int, height: int, model: str | None) -> int:
    """Count an image at the model's default detail. An unknown model counts as GPT-4o."""
    name = (model or "").lower()
    if "claude" in name:
        return min(_squares(width, height, 28), _CLAUDE_MOST_TOKENS)
    if "gemini" in name:
        return _GEMINI_TOKENS
    for family, most_patches, tokens in _PATCH_MODELS:
        if family.search(name):
            return ceil(min(_squares(width, height, 32), most_patches) * tokens)
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return 85 + 170 * _squares(max(1, int(width * scale)), max(1, int(height * scale)), 512)


def _squares(width: int, height: int, side: int) -> int:
    return ceil(width / side) * ceil(height / side)
