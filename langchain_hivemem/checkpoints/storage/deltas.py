"""A `DeltaChannel` stores a snapshot now and then, and is rebuilt from the writes since."""

from collections.abc import Collection
from dataclasses import dataclass

from langchain_hivemem.checkpoints.storage.thread import StoredCheckpoint, Thread, Write
from langchain_hivemem.checkpoints.storage.values import Reference


@dataclass(frozen=True)
class DeltaHistory:
    snapshot: Reference | None
    writes: list[Write]
    """Oldest first."""


def histories(
    thread: Thread, saved: StoredCheckpoint, channels: Collection[str]
) -> dict[str, DeltaHistory]:
    line = ancestors_needed(thread, saved, channels)
    writes = thread.writes(saved.namespace, [ancestor.id for ancestor in line])
    found = {}
    for channel in channels:
        depth = next((n for n, a in enumerate(line, 1) if channel in a.channels), len(line))
        found[channel] = DeltaHistory(
            line[depth - 1].channels.get(channel) if line else None,
            [w for a in reversed(line[:depth]) for w in writes[a.id] if w.channel == channel],
        )
    return found


def ancestors_needed(
    thread: Thread, saved: StoredCheckpoint, channels: Collection[str]
) -> list[StoredCheckpoint]:
    """Return a checkpoint's ancestors, nearest first, until each channel has had a snapshot."""
    line, wanted = [], set(channels)
    for ancestor in thread.ancestors(saved) if wanted else ():
        line.append(ancestor)
        if not (wanted := wanted - ancestor.channels.keys()):
            break
    return line


def rebuilt_channels(thread: Thread, saved: StoredCheckpoint) -> set[str]:
    """Return the delta channels that have been written, but have no snapshot in `saved`."""
    checkpoint, metadata = thread.header(saved)
    written = checkpoint["channel_versions"].keys() - saved.channels.keys()
    return written.intersection(metadata.get("counters_since_delta_snapshot") or ())
