"""Joining keyword and semantic scores into one ranking."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

CANDIDATES = 100
"""How many of each side's best results are worth fusing."""
_KEYWORD_SHARE = 0.6


def fuse(keyword: Mapping[Key, float], semantic: Mapping[Key, float]) -> dict[Key, float]:
    """Return scores from 0 to 1, best first, from BM25 scores and cosines.

    Scores are fused and not ranks, which would lose how far ahead a clear winner is.
    """
    share = _KEYWORD_SHARE if keyword and semantic else float(bool(keyword))
    best = max(keyword.values(), default=0.0) or 1.0
    fused = {key: share * score / best for key, score in keyword.items()}
    # What a cosine means depends on the model, so only its place in the range counts.
    low, high = min(semantic.values(), default=0.0), max(semantic.values(), default=0.0)
    for key, cosine in semantic.items():
        place = (cosine - low) / (high - low) if high - low > 1e-6 else 1.0
        fused[key] = fused.get(key, 0.0) + (1 - share) * place
    return dict(sorted(fused.items(), key=lambda entry: -entry[1]))
