"""What a turn costs as one user's memory grows: `python -m benchmarks.scale [DATA ...] [--large]`.

- CPU: an agent with a default `Hive` answers questions in a new thread, for users with different
  histories, who take turns. The messages are lines of prose that repeat after 2,000, so that few
  need embedding, and all are indexed. Each question is new, and is embedded by the default model.
  `--large` adds a user with 500,000 messages, which takes 2 GB of disk.
- Recall: one user has all the conversations of DATA, which `recall` describes, and distinct lines
  of prose up to 50,000 messages. Every third question is asked with the shortlist, and again with
  every passage scored.
"""

import argparse
import json
import random
import statistics
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from unittest.mock import patch

import psutil
from langchain_core.messages import AIMessage, HumanMessage

from benchmarks import agent_loop, recall
from benchmarks.conversations import index_all, store_thread
from benchmarks.measure import new_folder, report
from benchmarks.notes_recall import Remembered
from langchain_hivemem import Hive, HiveStore, Notes
from langchain_hivemem.recall import loading
from tests.support.chats import ask, build_agent
from tests.support.models import ScriptedModel

HISTORIES = [(20, 50), (2000, 2), (1000, 50)]  # Threads, and the messages in each.
LARGE_HISTORY = (10_000, 50)
DISTINCT_LINES, LINE_CHARACTERS, TURNS = 2000, 120, 30
PADDED_MESSAGES = 50_000


def line_of(number):
    return agent_loop.text_of(0, number * LINE_CHARACTERS, LINE_CHARACTERS)


def open_hive(folder, embeddings):
    store = HiveStore(folder, index={"embed": embeddings, "dims": 384})
    return Hive(notes=Notes(store), project="p")


def store_history(embeddings, threads, length):
    folder, rng = new_folder(), random.Random(0)
    with open_hive(folder, embeddings) as hive:
        for thread in range(threads):
            messages = [
                kind(line_of(rng.randrange(DISTINCT_LINES)), id=f"{thread}-{number}")
                for number, kind in enumerate([HumanMessage, AIMessage] * (length // 2))
            ]
            store_thread(hive.saver, thread, messages, user_id="ada", history_key="p")
        index_all(hive.saver)
    return folder


def cpu_of_turn(agent, number):
    question = f"What did I say about this? {line_of(DISTINCT_LINES + number)[:60]}"
    start = time.process_time()
    reply = ask(agent, question, "timed")
    time.sleep(0.05)  # The turn's work in the background counts too.
    assert reply.response_metadata["hivemem"]["recalled"]
    return time.process_time() - start


def report_cpu(histories):
    embeddings, process = Remembered(), psutil.Process()
    folders = [store_history(embeddings, *history) for history in histories]
    model = ScriptedModel(script=lambda _: "Noted.")
    with ExitStack() as stack:
        hives = [stack.enter_context(open_hive(folder, Remembered())) for folder in folders]
        agents, firsts = [build_agent(hive, model) for hive in hives], []
        hives[0].explain("This loads the model.", user_id="ada")
        for agent in agents:
            before = process.memory_info().rss
            seconds, growth = cpu_of_turn(agent, 0), process.memory_info().rss - before
            firsts.append([f"{seconds:.2f} s", f"{growth / 1e6:.0f} MB"])
        rounds = [[cpu_of_turn(agent, number) for agent in agents] for number in range(1, TURNS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    report(
        "The CPU time of a turn",
        ["History", "A turn", "Ratio", "A process's first turn", "Growth of its memory"],
        [
            [f"{threads:,} threads of {length}", f"{t * 1000:.0f} ms", f"{t / medians[0]:.2f}×", *f]
            for (threads, length), t, f in zip(histories, medians, firsts, strict=True)
        ],
    )


def one_user_of(paths):
    """Join the users of several data sets into one, and pad it with prose."""
    joined = {"notes": [], "speakers": [], "threads": [], "times": [], "questions": []}
    users = [user for path in paths for user in json.loads(path.read_bytes())]
    for number, user in enumerate(users):
        first = len(joined["notes"])
        joined["questions"] += [
            question | {"evidence": [first + turn for turn in question["evidence"]]}
            for question in user["questions"][::3]
        ]
        joined["threads"] += [f"{number}.{thread}" for thread in user["threads"]]
        for column in ("notes", "speakers", "times"):
            joined[column] += user[column]
    times = (datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=n) for n in count())
    for number in range(PADDED_MESSAGES - len(joined["notes"])):
        joined["notes"].append(agent_loop.text_of(0, number * 13, 60))
        joined["speakers"].append("assistant" if number % 2 else "user")
        joined["threads"].append(f"prose.{number // 50}")
        joined["times"].append(next(times).isoformat())
    return joined


def report_recall(paths):
    conversation = one_user_of(paths)
    user = recall.StoredUser(conversation["questions"], conversation)
    rows = []
    for name, max_scored in [("The shortlist", loading.MAX_SCORED), ("Every passage", 10**9)]:
        with patch.object(loading, "MAX_SCORED", max_scored):
            rows.append([name, recall.cell(recall.mean_of(list(user.ask_all())))])
    title = f"{len(user.questions)} questions, among {PADDED_MESSAGES:,} messages"
    report(title, ["Scored", "Evidence in the prompt (and added tokens)"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", type=Path)
    parser.add_argument("--large", action="store_true")
    arguments = parser.parse_args()
    report_cpu([*HISTORIES, LARGE_HISTORY] if arguments.large else HISTORIES)
    if arguments.data:
        report_recall(arguments.data)


if __name__ == "__main__":
    main()
