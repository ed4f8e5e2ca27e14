"""The rules of LangGraph's transcripts, checked against its own `InMemorySaver`."""

from uuid import uuid4

from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.base import TranscriptConflictError, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import _TranscriptEntry, _TranscriptWrite

from langchain_hivemem import HiveSaver
from tests.checkpoints.graphs import on

PUTS = st.lists(
    st.fixed_dictionaries(
        {
            "parent": st.integers(-2, -1),
            "transcript": st.sampled_from("aab"),
            "fork_of": st.sampled_from([None, None, "a"]),
            "base_error": st.sampled_from([0, 0, 0, -1, 1]),
            "entries": st.integers(0, 2),
            "changed": st.sampled_from([True, True, True, False]),
            # One letter for each attempt, which prefixes its entry ids. So a put is made once,
            # is repeated, or is repeated with other entries.
            "attempts": st.sampled_from(["m", "mm", "mx"]),
        }
    ),
    min_size=3,
    max_size=8,
)


def outcomes(saver, puts):
    stored, results = [(on(str(uuid4()), checkpoint_ns=""), 0)] * 2, []
    for version, put in enumerate(puts, 1):
        config, head = stored[put["parent"]]
        base = head + put["base_error"]
        checkpoint = empty_checkpoint() | {"channel_versions": {"log": version}}
        for ids in put["attempts"] if put["changed"] else "m":
            seqs = range(base + 1, base + 1 + put["entries"])
            write = _TranscriptWrite(
                put["transcript"],
                base,
                base + len(seqs),
                [_TranscriptEntry(seq, f"{ids}{seq}", f"put {version}") for seq in seqs],
                put["fork_of"],
                put["fork_of"] and base,
            )
            changed = {"log": version} if put["changed"] else {}
            try:
                saved = saver.put(
                    config, checkpoint | {"channel_values": {"log": write}}, {}, changed
                )
            except (ValueError, TranscriptConflictError) as error:
                results.append(isinstance(error, ValueError))
                continue
            if changed:
                stored.append((saved, write.head))
    for config, _ in stored[2:]:
        ref = saver.get(config)["channel_values"]["log"]
        results.append(saver.get_transcript(config=config, ref=ref))
    return results


@settings(max_examples=50)
@given(puts=PUTS)
def test_the_same_puts_are_stored_refused_or_in_conflict(location, puts):
    assert outcomes(HiveSaver(location), puts) == outcomes(InMemorySaver(), puts)
