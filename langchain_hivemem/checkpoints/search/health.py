"""What `hivemem doctor` checks and completes in the index of conversations."""

from collections.abc import Iterator
from functools import partial

from langchain_hivemem.checkpoints.search.index import NARROW, ConversationIndex
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.search.health import FIX, PROBE, Finding, check_index, finding
from langchain_hivemem.search.semantic_search import SemanticQuery
from langchain_hivemem.utils.batches import Progress


def examine(
    index: ConversationIndex, progress: Progress, *, fix: bool, has_model: bool
) -> Iterator[Finding]:
    """Threads that are not indexed are no problem: that is so until they are searched."""
    if not index.coverage(SearchScope()).threads:
        return
    probe = index.semantic.query(PROBE, progress) if index.semantic and has_model else None
    yield finding("conversations", partial(_check_coverage, index, probe, progress, fix))
    if probe is None:
        return
    # Only a wide search asks Chroma, so an embedded index is not built for a few messages.
    is_wanted = index.has_server or index.coverage(SearchScope()).scope.items > NARROW
    if is_wanted or probe.source.index.exists(probe.model):
        yield finding("conversation index", partial(check_index, probe, fix=fix))


def _check_coverage(
    index: ConversationIndex, probe: SemanticQuery | None, progress: Progress, fix: bool
) -> str:
    everything, model = SearchScope(), probe.model if probe else None
    if fix:
        index.complete(everything, model, progress)
    coverage, unreadable = index.coverage(everything), len(index.indexer.unreadable)
    total, lacking = (
        len(coverage.threads),
        len(index.unembedded(everything, model) if model else ()),
    )
    details = [f"{total - len(coverage.stale) - unreadable:,} of {total:,} threads are indexed"]
    if unreadable:
        details.append(f"{unreadable:,} cannot be read without their serde and key")
    if lacking:
        details.append(f"{lacking:,} of their vectors are still to be made")
    if lacking or coverage.stale:
        details.append(f"searches or {FIX} complete the index")
    return "; ".join(details)
