"""Compressing records of plain values, with msgpack and zstd."""

from collections import defaultdict
from typing import Any

import ormsgpack
import zstandard

# zstd's compression levels. Level 12 saves about 1% more than `TIGHT`, and is five times slower.
QUICK, TIGHT = 3, 6

# Stored rows refer to these bytes, so they must never change. Most rows are a few
# hundred bytes of LangGraph's own field names, too short to compress without a dictionary.
DICTIONARY = zstandard.ZstdCompressionDict(
    b"".join(
        map(
            ormsgpack.packb,
            [
                ["langchain_core.messages.human", "HumanMessage", "model_validate_json"],
                ["langgraph.types", "Send", "Interrupt", "__interrupt__", "__resume__"],
                {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0, "model_provider": ""},
                {"name": "", "args": {}, "id": "call_", "type": "tool_call", "text": "lc_run--"},
                {"content": "", "additional_kwargs": {}, "response_metadata": {}, "type": "human"},
                {"name": None, "id": "", "tool_call_id": "", "artifact": None, "status": "success"},
                {"tool_calls": [], "invalid_tool_calls": [], "usage_metadata": None},
                ["~__pregel_push, 0000000000, 0000000000", "__pregel_tasks", "__no_writes__"],
                ["~__pregel_pull, __start__", "~__pregel_pull, model", "~__pregel_pull, tools"],
                {"counters_since_delta_snapshot": {"messages": [1, 1]}, "run_id": ""},
                {"ls_integration": "langchain_create_agent", "history_key": "", "user_id": ""},
                {"source": "input", "step": 0, "parents": {}, "branch:to:agent": ["null", b""]},
                {"source": "loop", "updated_channels": ["branch:to:model", "messages"]},
                {"v": 4, "ts": "2026-01-01T00:00:00.000000+00:00", "msgpack": ["null", b""]},
                {"channel_versions": {"__start__": 1, "messages": 1, "branch:to:tools": 1}},
                {"versions_seen": {"__input__": {}, "__start__": {"__start__": 1}}},
                {"model": {"branch:to:model": 1}, "tools": {"branch:to:tools": 1}},
            ],
        )
    ),
    dict_type=zstandard.DICT_TYPE_RAWCONTENT,
)


# zstd's objects are slow to create, and serve one thread at a time. LangGraph starts new threads
# for each run, so idle objects are kept here and not in thread-local storage.
_compressors: dict[int, list[zstandard.ZstdCompressor]] = defaultdict(list)
_decompressors: list[zstandard.ZstdDecompressor] = []


def compress(record: object, level: int = QUICK) -> bytes:
    """Return a record of plain values as bytes."""
    try:
        compressor = _compressors[level].pop()
    except IndexError:
        compressor = zstandard.ZstdCompressor(level, DICTIONARY, write_checksum=True)
    data = compressor.compress(ormsgpack.packb(record))
    _compressors[level].append(compressor)
    return data


def decompress(data: bytes) -> Any:
    """Return the record that `compress` was given."""
    try:
        decompressor = _decompressors.pop()
    except IndexError:
        decompressor = zstandard.ZstdDecompressor(DICTIONARY)
    record = ormsgpack.unpackb(decompressor.decompress(data))
    _decompressors.append(decompressor)
    return record
