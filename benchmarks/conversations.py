"""The recall and speed of conversation search.

    python -m benchmarks.conversations [DATA] [--users N] [--postgres]

- Recall@10 is the share of a question's evidence among the ten results, averaged over questions.
  DATA has the format that `notes_recall` describes, plus each turn's `speakers`, `threads` and
  `times`. Each chat is stored as a thread, at its own time. The first speaker writes the human
  messages, and the other the AI messages.
- The agents' transcripts come from `transcripts`, in three arrangements.
- In the test with many users, each has 200 messages and all are indexed. The embeddings are fake,
  so that a model's time does not hide a difference.
"""

import argparse
import json
import math
import random
import statistics
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from itertools import cycle, groupby, product
from pathlib import Path

import numpy as np
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import empty_checkpoint

from benchmarks import transcripts
from benchmarks.measure import in_turns, medians, new_folder, report, seconds
from benchmarks.notes_recall import Remembered
from langchain_hivemem import HiveSaver, LocalEmbeddings
from tests.checkpoints.graphs import on
from tests.support.embeddings import ArbitraryEmbeddings
from tests.support.servers import Postgres

WORDS = ["".join(letters) for letters in product("bcdfgklmnprt", repeat=4)]
THREADS_PER_USER = 4
MESSAGES_PER_THREAD = 50
MESSAGES_PER_USER = THREADS_PER_USER * MESSAGES_PER_THREAD


def open_saver(location, embeddings, **options):
    saver = HiveSaver(location, **options)
    saver._storage.set_vectors(embeddings, None)
    return saver


def store_thread(saver, thread_id, messages, **configurable):
    checkpoint, versions = empty_checkpoint(), {"messages": 1}
    checkpoint.update(channel_values={"messages": messages}, channel_versions=versions)
    saver.put(on(thread_id, checkpoint_ns="", **configurable), checkpoint, {}, versions)


def index_all(saver):
    """Index the words and vectors of every thread, as `hivemem doctor --fix` does."""
    for finding in saver._source.search.check(fix=True, has_model=True):
        assert finding.ok, finding


def message_of(speaker, text, first_speaker, **fields):
    """Return a message of DATA. If the speakers have names, the first of them is the human."""
    if speaker in ("user", "assistant"):
        return (HumanMessage if speaker == "user" else AIMessage)(text, **fields)
    return (HumanMessage if speaker == first_speaker else AIMessage)(text, name=speaker, **fields)


def store_conversation(saver, clock, key, conversation, **configurable):
    """Store a conversation of DATA under a history key. A message's id is `KEY-INDEX`.

    `clock` is a list whose only item is the time that the saver's clock returns.
    """
    speakers = conversation["speakers"]
    for chat, turns in groupby(range(len(speakers)), conversation["threads"].__getitem__):
        messages = []
        for turn in turns:
            text = conversation["notes"][turn].removeprefix(f"{speakers[turn]}: ")
            messages.append(message_of(speakers[turn], text, speakers[0], id=f"{key}-{turn}"))
            clock[0] = datetime.fromisoformat(conversation["times"][turn]).replace(tzinfo=UTC)
        store_thread(saver, f"{key}-{chat}", messages, history_key=key, **configurable)


def measure_recall(location, embeddings, conversations):
    clock, shares = [datetime.now(UTC)], []
    with open_saver(location, embeddings, clock=lambda: clock[0]) as saver:
        for key, conversation in enumerate(conversations):
            store_conversation(saver, clock, key, conversation)
            index_all(saver)
            for question in conversation["questions"]:
                results = saver.search(question["question"], history_key=key)
                found_ids = {result.message.id for result in results}
                evidence_ids = {f"{key}-{turn}" for turn in question["evidence"]}
                shares.append(len(evidence_ids & found_ids) / len(evidence_ids))
    return statistics.mean(shares)


def report_recall(path, embeddings, server):
    conversations = json.loads(path.read_bytes())
    sqlite = measure_recall(new_folder(), embeddings, conversations)
    postgres = measure_recall(server.create_database(), embeddings, conversations)
    keywords_only = measure_recall(":memory:", None, conversations)
    question_count = sum(len(conversation["questions"]) for conversation in conversations)
    report(
        f"Evidence recall@10, {question_count} questions",
        ["Search", "SQLite", "PostgreSQL"],
        [
            ["The defaults", f"{sqlite:.3f}", f"{postgres:.3f}"],
            ["No embedding model", f"{keywords_only:.3f}", ""],
        ],
    )


def search_transcripts(embeddings, seed):
    """Return the rank of each fact in the results for its question, or infinity."""
    ranks = {}
    with open_saver(":memory:", embeddings) as saver:
        for number, messages in enumerate(transcripts.threads(seed)):
            store_thread(saver, number, messages)
        index_all(saver)
        for fact, question in (transcripts.SAID_BY_PERSON | transcripts.SAID_BY_MODEL).items():
            results = enumerate(saver.search(question), 1)
            ranks[fact] = next((rank for rank, found in results if fact in found.passage), math.inf)
    return ranks


def report_transcripts(embeddings):
    rows = []
    for name, model in [("The defaults", embeddings), ("No embedding model", None)]:
        runs = [search_transcripts(model, seed) for seed in range(3)]
        columns = [
            [ranks[fact] <= depth for ranks in runs for fact in facts]
            for facts in (transcripts.SAID_BY_PERSON, transcripts.SAID_BY_MODEL)
            for depth in (1, 10)
        ]
        rows.append([name, *(f"{np.mean(column):.0%}" for column in columns)])
    headings = [
        "Search",
        "A user's fact is first",
        "Is in the top ten",
        "A fact deep in an answer is first",
        "Is in the top ten",
    ]
    report("Agents' transcripts", headings, rows)


def store_users(saver, user_count):
    """Store random messages whose word frequencies follow Zipf's law."""
    weights = np.cumsum(1 / np.arange(1, len(WORDS) + 1)).tolist()
    for chat in range(THREADS_PER_USER):  # Users take turns, so that their rows are interleaved.
        for user in range(user_count):
            rng = random.Random(f"{user} {chat}")
            messages = []
            for number in range(MESSAGES_PER_THREAD):
                kind = AIMessage if number % 2 else HumanMessage
                text = " ".join(rng.choices(WORDS, cum_weights=weights, k=8))
                messages.append(kind(text, id=f"{user}-{chat}-{number}"))
            store_thread(saver, f"{user}-{chat}", messages, user_id=user)


def time_one_users_search(new_location, user_count):
    """Compare one user's search in a database of their own with one that has many users."""
    searches = {}
    with ExitStack() as savers:
        for name, count in [("alone", 1), ("among all", user_count)]:
            saver = savers.enter_context(open_saver(new_location(), ArbitraryEmbeddings()))
            store_users(saver, count)
            index_all(saver)
            queries = cycle(f"{WORDS[n]} {WORDS[n + 30]} {WORDS[n + 300]}" for n in range(50))
            searches[name] = partial(search_next, saver, queries)
        alone, among_all = medians(in_turns(searches, 200)).values()
    return [f"{alone * 1000:.1f} ms", f"{among_all * 1000:.1f} ms", f"{among_all / alone:.2f}×"]


def search_next(saver, queries):
    saver.search(next(queries), user_id=0)


def report_users(user_count, server):
    rows = [["SQLite", *time_one_users_search(new_folder, user_count)]]
    if server:
        rows.append(["PostgreSQL", *time_one_users_search(server.create_database, user_count)])
    report(
        f"One user's search among {user_count * MESSAGES_PER_USER:,} messages "
        f"of {user_count:,} users",
        ["Database", "Alone", "Among all", "Ratio"],
        rows,
    )


def report_first_search(user_count):
    with open_saver(new_folder(), LocalEmbeddings()) as saver:
        store_thread(saver, "oldest", [HumanMessage("The vault code is 7731", id="fact")])
        store_users(saver, user_count)
        results = []
        elapsed = seconds(lambda: results.extend(saver.search("vault code")))
    is_found = results and results[0].message.id == "fact"
    report(
        "The first search, with nothing indexed",
        ["Messages", "Time", "Finds the oldest message"],
        [[f"{user_count * MESSAGES_PER_USER:,}", f"{elapsed:.1f} s", "yes" if is_found else "no"]],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument(
        "--postgres", action="store_true", help="Also time many users on PostgreSQL."
    )
    arguments, embeddings = parser.parse_args(), Remembered()
    with Postgres() as server:
        if arguments.data:
            report_recall(arguments.data, embeddings, server)
        else:
            print("Recall@10 needs DATA.", file=sys.stderr)
        report_transcripts(embeddings)
        report_users(arguments.users, server if arguments.postgres else None)
    report_first_search(max(arguments.users // 10, 1))


if __name__ == "__main__":
    main()
