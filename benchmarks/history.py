"""Compare `MessageWindow` with `trim_messages`, and measure a stored session as it grows.

Each turn of the conversation is a question, a tool call, a result of 120 words and an answer of
40 words. The words are drawn with a fixed seed from Python's documentation. The contenders run
alternately in one process, and each figure is a median.

Window: both trim 100 and 10,000 messages to 4,000 tokens, and neither caches counts between calls.
Each runs with two counters: tiktoken's o200k_base, which `trim_messages` gets from `ChatOpenAI` as
LangChain's documentation shows, and LangChain's approximate counter, which uses no tokenizer. A
window shrinks old tool results, so it keeps more turns and has more messages to count.

One long turn: a window of ten messages trims one question followed by many AI messages.

Hive's window: 300 turns pass through the 8,000-token window that `Hive` uses, without notes or
recall. Each turn is between 0.5 and 1.5 times the mean length. The summarizer is a fake that
returns as many words as it is asked for. "Repeats the prompt before" is the share of a prompt's
characters that form a common prefix with the previous prompt. That share and the share of the
budget used are averaged from the first cut on.

Stored session: `.messages` is read with `max_tokens=4000` through a new history object each time,
as in a chain. Both sessions are in one database and end with the same 1,000 messages. Memory is the
peak that tracemalloc reports for one call.
"""

import os
import random
import re
import tracemalloc
from functools import partial
from itertools import pairwise
from pydoc_data.topics import topics
from statistics import mean

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, trim_messages
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI

from benchmarks.measure import in_turns, medians, new_folder, report
from langchain_hivemem import Hive, HiveChatMessageHistory, MessageWindow
from langchain_hivemem.messages.counting import ModelMeter
from tests.support.servers import Postgres

BUDGET = 4000
WORDS = [word for text in topics.values() for word in text.split() if word.isalpha()]


def conversation(length):
    rng = random.Random(0)

    def text(words):
        return " ".join(rng.choices(WORDS, k=words))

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
    rows = []
    for counter, ours, theirs in (
        ("tiktoken", "gpt-4o", model),
        ("approximate", count_tokens_approximately, "approximate"),
    ):
        window = MessageWindow(max_tokens=BUDGET, token_counter=ours)
        contenders = {
            "ours": partial(window.invoke, messages),
            "theirs": partial(trim, token_counter=theirs),
        }
        kept = [len(action()) // 4 for action in contenders.values()]
        times = list(medians(in_turns(contenders, rounds=15)).values())
        cells = [f"{t * 1000:.1f} ms, {n} turns" for t, n in zip(times, kept, strict=True)]
        rows.append([f"{len(messages):,}", counter, *cells, f"{times[1] / times[0]:.2f}×"])
    return rows


def compare_long_turns():
    window = MessageWindow(capacity=10)
    turns = {
        n: [HumanMessage("Go."), *(AIMessage("Step.") for _ in range(n))] for n in (200, 20_000)
    }
    times = medians(in_turns({n: partial(window.invoke, turns[n]) for n in turns}, rounds=30))
    return [[f"{length:,}", f"{time * 1000:.1f} ms"] for length, time in times.items()]


def measure_hive_window(words, summarizes, budget=8000):
    rng, calls = random.Random(0), []

    def text(length):
        return " ".join(rng.choices(WORDS, k=int(length)))

    def summarize(prompt):
        calls.append(prompt)
        return text(re.search(r"(\d+) words", prompt[0].text)[1])

    llm = RunnableLambda(summarize) if summarizes else None
    with Hive(":memory:", max_tokens=budget, llm=llm) as hive:
        window = hive.window
    messages, prompts = [], []
    for _ in range(300):
        length = words * rng.uniform(0.5, 1.5)
        messages.append(HumanMessage(text(length / 4)))
        prompts.append(window.invoke(messages))
        messages.append(AIMessage(text(length * 3 / 4)))
    first_cut = next(turn for turn, prompt in enumerate(prompts) if prompt[0] != messages[0])
    sent = ["\n".join(message.text for message in prompt) for prompt in prompts[first_cut - 1 :]]
    repeated = mean(
        len(os.path.commonprefix([previous, current])) / len(current)  # noqa: RUF071
        for previous, current in pairwise(sent)
    )
    used = mean(map(ModelMeter(None).total, prompts[first_cut:])) / budget
    return [words, len(calls) if summarizes else "none", f"{repeated:.0%}", f"{used:.0%}"]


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
    ]


def main():
    os.environ["HIVEMEM_TOKENIZER"] = "tiktoken"
    report(
        f"A window of {BUDGET:,} tokens: time, and turns kept",
        ["Messages", "Counter", "`MessageWindow`", "`trim_messages`", "Their time against ours"],
        [row for length in (100, 10_000) for row in compare_windows(conversation(length))],
    )
    report("A window of ten messages on one long turn", ["Messages", "Time"], compare_long_turns())
    report(
        "Hive's window of 8,000 tokens over 300 turns",
        ["Words in a turn", "Summarizer calls", "Repeats the prompt before", "Budget used"],
        [measure_hive_window(words, llm) for words in (40, 150, 400) for llm in (False, True)],
    )
    messages = conversation(100_000)
    with Postgres(durable=True) as postgres:
        locations = {"SQLite": new_folder(), "PostgreSQL": postgres.create_database()}
        rows = [compare_sessions(name, location, messages) for name, location in locations.items()]
    report(
        "`.messages` on a stored session: time and peak memory",
        ["Database", "1,000 messages", "100,000 messages", "Ratio"],
        rows,
    )


if __name__ == "__main__":
    main()
