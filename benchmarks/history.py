"""History: a window against `trim_messages`, and a stored session as it grows.

Each turn of the conversation is a question, a tool call, a result of 120 words and an answer of
40. The words are drawn with a fixed seed from Python's own documentation. The contenders take
turns in one process, and each figure is a median.

Window: both trim 10,000 messages to 4,000 tokens of tiktoken's o200k_base, and neither keeps
counts between calls. `trim_messages` counts with `ChatOpenAI`, as LangChain's documentation shows,
and then with its own approximate counter, which uses no tokenizer.

Stored session: `.messages` with `max_tokens=4000`, through a new history object each time, as a
chain does. Both sessions share one database and end with the same 1,000 messages. Memory is the
peak that tracemalloc sees during one call.
"""

import os
import random
import tracemalloc
from functools import partial
from pydoc_data.topics import topics

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, trim_messages
from langchain_openai import ChatOpenAI

from benchmarks.measure import in_turns, medians, new_folder, report, verdict
from langchain_hivemem import HiveChatMessageHistory, MessageWindow
from tests.support.servers import Postgres

BUDGET = 4000
WORDS = [word for text in topics.values() for word in text.split() if word.isalpha()]


def conversation(length):
    chance = random.Random(0)

    def text(words):
        return " ".join(chance.choices(WORDS, k=words))

    messages = []
    for turn in range(length // 4):
        call = {"name": "search", "args": {"query": text(4)}, "id": f"call_{turn}"}
        messages += [
            HumanMessage(text(15)),
            AIMessage("", tool_calls=[call]),
            ToolMessage(text(120), tool_call_id=call["id"]),
            AIMessage(text(40)),
        ]
    return messages


def compare_windows(messages):
    trim = partial(trim_messages, messages, max_tokens=BUDGET, start_on="human")
    model = ChatOpenAI(model="gpt-4o", api_key="unused")
    window = MessageWindow(max_tokens=BUDGET, token_counter="gpt-4o")
    contenders = {
        "`MessageWindow`, tiktoken": lambda: window.invoke(messages),
        "`trim_messages`, tiktoken": lambda: trim(token_counter=model),
        "`trim_messages`, approximate": lambda: trim(token_counter="approximate"),
    }
    kept = {name: action() for name, action in contenders.items()}
    times = medians(in_turns(contenders, rounds=15))
    ours, peer, _ = times.values()
    report(
        f"A window of {BUDGET:,} tokens on {len(messages):,} messages",
        ["Trimmer", "Time", "Against ours", "Turns kept"],
        [
            [name, f"{time * 1000:.1f} ms", f"{time / ours:.1f}×", len(kept[name]) // 4]
            for name, time in times.items()
        ],
    )
    print(f"\n10× faster than `trim_messages` with tiktoken: {verdict(peer >= 10 * ours)}.")
    print(f"100× (the aim): {verdict(peer >= 100 * ours)}.")


def peak_bytes(action):
    tracemalloc.start()
    action()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def compare_sessions(database, location, messages):
    def read(session_id):
        return HiveChatMessageHistory(session_id, location, max_tokens=BUDGET).messages

    lengths = (1000, len(messages))
    for length in lengths:
        HiveChatMessageHistory(length, location).add_messages(messages[-length:])
    reads = {length: partial(read, length) for length in lengths}
    assert reads[lengths[0]]() == reads[lengths[1]]()
    short, long = medians(in_turns(reads, rounds=100)).values()
    small, large = map(peak_bytes, reads.values())
    return [
        database,
        f"{short * 1000:.1f} ms, {small / 1024:.0f} KB",
        f"{long * 1000:.1f} ms, {large / 1024:.0f} KB",
        f"{long / short:.2f}×, {large / small:.2f}×",
        verdict(long <= 2 * short and large <= 2 * small),
    ]


def main():
    os.environ["HIVEMEM_TOKENIZER"] = "tiktoken"
    compare_windows(conversation(10_000))
    messages = conversation(100_000)
    with Postgres(durable=True) as postgres:
        locations = {"SQLite": new_folder(), "PostgreSQL": postgres.create_database()}
        rows = [compare_sessions(*each, messages) for each in locations.items()]
    report(
        "`.messages` on a stored session: time and peak memory",
        ["Database", "1,000 messages", "100,000 messages", "Ratio", "At most 2×"],
        rows,
    )


if __name__ == "__main__":
    main()
