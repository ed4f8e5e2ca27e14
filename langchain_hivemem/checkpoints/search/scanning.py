"""Choosing what to index first of a large backlog, by a scan for the query's words.

The scan reads stored bytes and builds no message, so it is far quicker than indexing.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from langchain_hivemem.checkpoints.search.queries import SearchedThread
from langchain_hivemem.checkpoints.storage.codec import UnreadableThread
from langchain_hivemem.checkpoints.storage.thread import Storage
from langchain_hivemem.search import keywords

_MAX_WORDS = 16
_MATCHES, _THREADS = 300, 40
_WITH_NEIGHBOURS, _REACH = 20, 4
_NEWEST = 100


def likeliest(
    storage: Storage, threads: Sequence[SearchedThread], query: str, deadline: float
) -> dict[int, set[int]]:
    """Return the items that match best and the newest, by thread. It stops at `deadline`."""
    words = list(keywords.query_words(query).items())[:_MAX_WORDS]
    holders: dict[str, list[tuple[int, int]]] = {_needle(*pair): [] for pair in words}
    chosen: dict[int, set[int]] = defaultdict(set)
    newest: dict[int, list[int]] = {}
    total = 0
    for thread in threads:
        texts = _texts(storage, thread)
        newest = newest or {thread.id: list(texts)[:_NEWEST]}
        total += len(texts)
        for needle, found in holders.items():
            found += [(thread.id, number) for number, text in texts.items() if needle in text]
        if not holders or monotonic() > deadline:
            break
    scores: dict[tuple[int, int], float] = defaultdict(float)
    for found in holders.values():
        rarity = keywords.rarity(len(found), total)
        for place in found:
            scores[place] += rarity
    for rank, ((thread_id, number), _) in enumerate(Counter(scores).most_common(_MATCHES)):
        if thread_id in chosen or len(chosen) < _THREADS:
            reach = _REACH if rank < _WITH_NEIGHBOURS else 0
            chosen[thread_id].update(range(number - reach, number + reach + 1))
    for thread_id, numbers in newest.items():
        chosen[thread_id].update(numbers)
    return chosen


def _needle(term: str, word: str) -> str:
    """Return the longest start of a word that is in its term, and so in its other forms."""
    return next((word[:n] for n in range(len(word), 0, -1) if term.startswith(word[:n])), word)


def _texts(storage: Storage, listed: SearchedThread) -> dict[int, str]:
    """Return the text in each of a thread's items, newest first."""
    with suppress(UnreadableThread), storage.existing(listed.thread_id) as thread:
        if thread and thread.row.id == listed.id:
            digests, replay = thread.items.labels.digests, thread.row.replay
            numbers = [n for n in range(len(digests) - 1, 0, -1) if digests[n] and n not in replay]
            payloads = zip(numbers, thread.items.blocks.read(numbers), strict=True)
            return {n: keywords.folded(data.decode(errors="ignore")) for n, (_, data) in payloads}
    return {}
