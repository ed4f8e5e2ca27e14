"""Searching conversations: `python -m benchmarks.conversations [DATA] [--users N]`.

- Recall@10 is the share of a question's evidence among the ten results, averaged over questions.
  DATA is as `notes_recall` describes it, with each turn's `speakers`, `threads` and `times`. Each
  chat is a thread, written at its time. One speaker is the person and the other the model.
- Agents' transcripts are those of `transcripts`, in three arrangements.
- Among many users, each has 200 messages and all are indexed. A stand-in makes the vectors at
  once, so no model's time hides a difference.
- A saver that is never searched is set against one on a database with no index tables or triggers.
"""

import argparse
import json
import random
import sqlite3
import statistics
import sys
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from itertools import count, cycle, groupby, product
from pathlib import Path

import numpy as np
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import empty_checkpoint

from benchmarks import transcripts
from benchmarks.measure import in_turns, medians, new_folder, report, seconds
from benchmarks.notes_recall import Remembered
from langchain_hivemem import HiveSaver, LocalEmbeddings
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.recall.records import ThreadFilter
from tests.checkpoints.graphs import chat_graph, on, say
from tests.support.embeddings import ArbitraryEmbeddings
from tests.support.servers import Postgres

WORDS = ["".join(letters) for letters in product("bcdfgklmnprt", repeat=4)]


def open_saver(location, embeddings, **options):
    saver = HiveSaver(location, **options)
    saver._storage.set_vectors(embeddings, None)
    return saver


def store(saver, thread_id, messages, **configurable):
    checkpoint, versions = empty_checkpoint(), {"messages": 1}
    checkpoint.update(channel_values={"messages": messages}, channel_versions=versions)
    saver.put(on(thread_id, checkpoint_ns="", **configurable), checkpoint, {}, versions)


def index_all(saver):
    list(saver._source.search.check(fix=True, has_model=True))


def store_conversation(saver, clock, key, conversation):
    """Write a conversation of DATA under a history key. A message's id is `KEY-INDEX`."""
    speakers = conversation["speakers"]
    for chat, turns in groupby(range(len(speakers)), conversation["threads"].__getitem__):
        messages = []
        for turn in turns:
            kind = HumanMessage if speakers[turn] == speakers[0] else AIMessage
            text = conversation["notes"][turn].removeprefix(f"{speakers[turn]}: ")
            messages.append(kind(text, name=speakers[turn], id=f"{key}-{turn}"))
            clock[0] = datetime.fromisoformat(conversation["times"][turn]).replace(tzinfo=UTC)
        store(saver, f"{key}-{chat}", messages, history_key=key)


def recall(location, embeddings, conversations):
    clock, shares = [datetime.now(UTC)], []
    with open_saver(location, embeddings, clock=lambda: clock[0]) as saver:
        for key, conversation in enumerate(conversations):
            store_conversation(saver, clock, key, conversation)
            index_all(saver)
            for asked in conversation["questions"]:
                found = {one.message.id for one in saver.search(asked["question"], history_key=key)}
                shares.append(statistics.mean(f"{key}-{n}" in found for n in {*asked["evidence"]}))
    return statistics.mean(shares)


def report_recall(path, embeddings, server):
    conversations = json.loads(path.read_bytes())
    places = [new_folder(), server.create_database()]
    both = [recall(place, embeddings, conversations) for place in places]
    report(
        f"Evidence recall@10, {sum(len(each['questions']) for each in conversations)} questions",
        ["Search", "SQLite", "PostgreSQL"],
        [
            ["The defaults", *(f"{share:.3f}" for share in both)],
            ["Words alone", f"{recall(':memory:', None, conversations):.3f}", ""],
        ],
    )


def in_transcripts(embeddings, seed):
    """Return the rank of each fact, whether its question counts as related, and the others'."""
    ranks, related = {}, []
    with open_saver(":memory:", embeddings) as saver:
        for number, messages in enumerate(transcripts.threads(seed)):
            store(saver, number, messages)
        index_all(saver)
        find = partial(saver._source.search.find, ThreadFilter(Selection(Scope())))
        for fact, question in (transcripts.SAID_BY_PERSON | transcripts.SAID_BY_MODEL).items():
            found = find(question)
            passages = [hit.public().passage for hit in found.hits]
            ranks[fact] = next((n for n, text in enumerate(passages, 1) if fact in text), 99)
            related.append(found.is_related)
        return ranks, related, [find(question).is_related for question in transcripts.UNRELATED]


def report_transcripts(embeddings):
    rows = []
    for name, model in [("The defaults", embeddings), ("Words alone", None)]:
        ranks, related, unrelated = zip(*(in_transcripts(model, n) for n in range(3)), strict=True)
        shares = [
            [each[fact] <= depth for each in ranks for fact in facts]
            for facts in (transcripts.SAID_BY_PERSON, transcripts.SAID_BY_MODEL)
            for depth in (1, 10)
        ]
        rows.append([name, *(f"{np.mean(one):.0%}" for one in (*shares, related, unrelated))])
    headings = ["A person's fact: first", "in ten", "Deep in an answer: first", "in ten"]
    headings += ["Questions taken as related", "Unrelated ones taken so"]
    report("Agents' transcripts", ["Search", *headings], rows)


def store_users(saver, users):
    weights = np.cumsum(1 / np.arange(1, len(WORDS) + 1)).tolist()
    for chat in range(4):  # In turns, so that no user's rows lie together.
        for user in range(users):
            chance = random.Random(f"{user} {chat}")
            texts = [" ".join(chance.choices(WORDS, cum_weights=weights, k=8)) for _ in range(50)]
            messages = [
                kind(text, id=f"{user}-{chat}-{n}")
                for n, kind, text in zip(count(), cycle([HumanMessage, AIMessage]), texts)
            ]
            store(saver, f"{user}-{chat}", messages, user_id=user)


def among_users(places, users):
    savers = {
        n: open_saver(place, ArbitraryEmbeddings())
        for n, place in zip((1, users), places, strict=True)
    }
    actions = {}
    for number, saver in savers.items():
        store_users(saver, number)
        index_all(saver)
        queries = cycle(f"{WORDS[n]} {WORDS[n + 30]} {WORDS[n + 300]}" for n in range(50))
        actions[number] = lambda s=saver, q=queries: s.search(next(q), user_id=0)
    alone, among = medians(in_turns(actions, 200)).values()
    for saver in savers.values():
        saver.close()
    return [f"{alone * 1000:.1f} ms", f"{among * 1000:.1f} ms", f"{among / alone:.2f}×"]


def report_users(users, server):
    rows = [["SQLite", *among_users([new_folder(), new_folder()], users)]]
    if server:
        rows.append(["PostgreSQL", *among_users([server.create_database() for _ in "ab"], users)])
    report(
        f"One user's search among {users * 200:,} messages of {users:,} users",
        ["Database", "Alone", "Among all", "Ratio"],
        rows,
    )


def report_backlog(users):
    with open_saver(new_folder(), LocalEmbeddings()) as saver:
        store(saver, "oldest", [HumanMessage("The vault code is 7731", id="fact")])
        store_users(saver, users)
        found = []
        spent = seconds(lambda: found.extend(saver.search("vault code")))
    report(
        "The first search, with nothing indexed",
        ["Messages", "Time", "Finds the oldest message"],
        [
            [
                f"{users * 200:,}",
                f"{spent:.1f} s",
                "yes" if found and found[0].message.id == "fact" else "no",
            ]
        ],
    )


def report_unsearched(turns=300):
    folders = {"with": new_folder(), "without": new_folder()}
    savers = {name: HiveSaver(folder) for name, folder in folders.items()}
    with closing(sqlite3.connect(folders["without"] / "hivemem.db")) as bare:
        parts = (
            "SELECT type, name FROM sqlite_master WHERE name LIKE 'conversation%' ORDER BY 1 DESC"
        )
        for kind, name in bare.execute(parts).fetchall():
            bare.execute(f"DROP {kind} IF EXISTS {name}")
    actions = {
        name: partial(say, chat_graph(saver), "look at this", "chat")
        for name, saver in savers.items()
    }
    times = {name: [] for name in actions}
    for turn in range(turns):  # Each goes first as often as the other.
        for name in sorted(actions, reverse=turn % 2):
            times[name].append(seconds(actions[name]))
    added = statistics.median(a / b for a, b in zip(*times.values(), strict=True)) - 1
    report(
        f"A saver that is never searched, over {turns} turns",
        ["A turn", "With no index in the database", "Added"],
        [[*(f"{spent * 1000:.1f} ms" for spent in medians(times).values()), f"{added:+.1%}"]],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("--postgres", action="store_true", help="Time many users there too.")
    arguments, embeddings = parser.parse_args(), Remembered()
    with Postgres() as server:
        if arguments.data:
            report_recall(arguments.data, embeddings, server)
        else:
            print("Recall@10 needs DATA.", file=sys.stderr)
        report_transcripts(embeddings)
        report_users(arguments.users, server if arguments.postgres else None)
    report_backlog(max(arguments.users // 10, 1))
    report_unsearched()


if __name__ == "__main__":
    main()
