"""What tenants and encryption cost: `python -m benchmarks.organizations [--tenants N]`.

- Tenants: each has the user `1001`, with two threads of 20 messages and three notes, and three
  shared notes. All are indexed. A turn is one model call of an agent with a `Hive`. The embeddings
  are fake, so that a model's time does not hide a difference.
- Encryption: the agent of `benchmarks.hive`, with 200 notes and the default embedding model, runs
  the same turns in a plain and in an encrypted location. The first 30 turns are not timed.
- A restart: a new process searches 10,000 messages of 150 characters, which another process has
  indexed. The time includes loading the embedding model, but not the imports.
"""

import argparse
import json
import os
import random
from contextlib import ExitStack
from functools import partial
from itertools import count

from langchain_core.messages import AIMessage, HumanMessage

from benchmarks import agent_loop
from benchmarks.conversations import index_all, store_thread
from benchmarks.hive import search, with_notes, working_model
from benchmarks.measure import in_turns, medians, new_folder, report
from langchain_hivemem import Hive, HiveStore, Notes
from tests.support.chats import ask, build_agent
from tests.support.embeddings import ArbitraryEmbeddings
from tests.support.models import ScriptedModel
from tests.support.processes import run_python
from tests.support.servers import Postgres

USER = "1001"
MESSAGES = 10_000
FIRST_SEARCH = """
    import json, sys, time, psutil
    from langchain_hivemem import HiveSaver

    process, times = psutil.Process(), []
    before = process.memory_info().rss
    saver = HiveSaver(sys.argv[1], encryption_key=bytes.fromhex(sys.argv[2]) or None)
    for query in ("How is a socket closed?", "Which errors does the parser raise?"):
        start = time.perf_counter()
        assert saver.search(query, user_id="1001")
        times.append(time.perf_counter() - start)
    print(json.dumps([*times, process.memory_info().rss - before]))
"""


def random_text(rng, size):
    return agent_loop.text_of(0, rng.randrange(len(agent_loop.prose()) - size), size)


def random_messages(rng, number, size):
    kinds = [HumanMessage, AIMessage] * (number // 2)
    return [kind(random_text(rng, size), id=f"{rng.random()}") for kind in kinds]


def store_tenant(hive, tenant):
    rng, owner = random.Random(tenant), {"user_id": USER, "tenant_id": tenant}
    for thread in (f"{tenant} a", f"{tenant} b"):
        store_thread(hive.saver, thread, random_messages(rng, 20, 80), history_key="p", **owner)
    for user in (USER, None):
        notes = Notes(hive.store, project="p", author="a", user_id=user, tenant_id=tenant)
        notes.remember_many({"text": random_text(rng, 80)} for _ in range(3))


def take_turn(agent, rng, **caller):
    ask(agent, random_text(rng, agent_loop.QUESTION), "timed", USER, **caller)


def compare(turns):
    """Time two functions in turn, and return their medians and the ratio as table cells."""
    in_turns(turns, 30)
    first, second = medians(in_turns(turns, 60)).values()
    return [f"{first * 1000:.1f} ms", f"{second * 1000:.1f} ms", f"{second / first:.2f}×"]


def time_tenants(new_location, tenant_count):
    turns, index = {}, {"embed": ArbitraryEmbeddings(), "dims": 384}
    with ExitStack() as stack:
        for name, number in [("alone", 1), ("among all", tenant_count)]:
            store = stack.enter_context(HiveStore(new_location(), index=index))
            hive = stack.enter_context(Hive(notes=Notes(store), project="p"))
            for tenant in range(number):
                store_tenant(hive, str(tenant))
            index_all(hive.saver)
            store.search((), query="Indexes all the notes")
            agent = build_agent(hive, ScriptedModel(script=lambda _: "Noted."))
            turns[name] = partial(take_turn, agent, random.Random(0), tenant_id="0")
        return compare(turns)


def time_encryption(new_location):
    def turn(agent, numbers):
        ask(agent, agent_loop.text_of(next(numbers), 0, agent_loop.QUESTION), "timed", USER)

    turns = {}
    with ExitStack() as stack:
        for key in (None, os.urandom(32)):
            hive = stack.enter_context(Hive(new_location(), project="p", encryption_key=key))
            agent = build_agent(with_notes(hive), working_model(), [search])
            turns[key] = partial(turn, agent, count())
        return compare(turns)


def time_restart(key):
    folder, rng = new_folder(), random.Random(0)
    with Hive(folder, project="p", encryption_key=key or None) as hive:
        for thread in range(MESSAGES // 50):
            store_thread(hive.saver, thread, random_messages(rng, 50, 150), user_id=USER)
        index_all(hive.saver)
    first, second, memory = json.loads(run_python(FIRST_SEARCH, folder, key.hex()))
    return [f"{first:.2f} s", f"{second * 1000:.0f} ms", f"{memory / 1e6:.0f} MB"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=1000)
    tenants = parser.parse_args().tenants
    with Postgres() as server:
        databases = {"SQLite": new_folder, "PostgreSQL": server.create_database}
        report(
            f"One user's turn among {tenants:,} tenants",
            ["Database", "Alone", "Among all", "Ratio"],
            ([name, *time_tenants(new, tenants)] for name, new in databases.items()),
        )
        report(
            "A turn of two model calls",
            ["Database", "Plain", "Encrypted", "Ratio"],
            ([name, *time_encryption(new)] for name, new in databases.items()),
        )
    report(
        f"A new process searches {MESSAGES:,} messages on SQLite",
        ["Location", "First search", "Second", "Growth of its memory"],
        [["Plain", *time_restart(b"")], ["Encrypted", *time_restart(os.urandom(32))]],
    )


if __name__ == "__main__":
    main()
