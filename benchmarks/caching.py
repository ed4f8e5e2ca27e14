"""How much of a chat's prompts a provider serves from its cache, and what the prompts cost.

    python -m benchmarks.caching DATA ...

Each DATA is a data set in the format that `conversations` describes. A user's last 20 turns are
sent through a provider's real client to a server on loopback, which gives the recorded answers.
The default `Hive` holds the user's earlier chats, and 30 of their earlier messages as notes.
`tests/support/prompt_cache.py` scores the requests by the provider's rule.
"""

import argparse
import json
import os
import shutil
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from pathlib import Path

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from benchmarks import agent_loop
from benchmarks.conversations import index_all, store_conversation
from benchmarks.hive import search
from benchmarks.measure import new_folder, report
from langchain_hivemem import Hive, Notes
from tests.support import providers
from tests.support.chats import SYSTEM, ask
from tests.support.prompt_cache import Usage, score

TURNS, NOTES, USERS = 20, 30, 3
KEY, USER = "chat", "ada"
LONG_ANSWER = 1600  # In characters.
LARGE = "max_tokens=30,000"


class Chat:
    """One user's last turns, and a folder with all that came before."""

    def __init__(self, user):
        speakers, texts = user["speakers"], [note.partition(": ")[2] for note in user["notes"]]
        start = len(texts) - 2 * TURNS
        start -= speakers[start] != speakers[0]
        self.questions, self.answers = texts[start::2][:TURNS], texts[start + 1 :: 2][:TURNS]
        earlier = {key: user[key][:start] for key in ("notes", "speakers", "threads", "times")}
        said = zip(texts[:start], speakers, strict=False)
        own = [text[:200] for text, speaker in said if speaker == speakers[0] and len(text) > 40]
        self._folder, self._clock = new_folder(), [datetime.now(UTC)]
        with self._open(self._folder) as hive:
            store_conversation(hive.saver, self._clock, KEY, earlier, user_id=USER)
            index_all(hive.saver)
            notes = Notes(hive.store, project=KEY, user_id=USER, author=USER)
            notes.remember_many({"text": text} for text in own[:: len(own) // NOTES][:NOTES])
        self._clock[0] += timedelta(days=1)

    def _open(self, folder, **options):
        return Hive(folder, project=KEY, clock=lambda: self._clock[0], **options)

    def replies(self, kind):
        if kind == "long answers":
            return (agent_loop.text_of(turn, 0, LONG_ANSWER) for turn in range(TURNS))
        if kind == "a tool call in each turn":
            pairs = ((("search", {"page": n}), answer) for n, answer in enumerate(self.answers))
            return chain.from_iterable(pairs)
        return iter(self.answers)

    def usage(self, api, setup, kind="as recorded"):
        """`setup` is one of `providers.SETUPS`, "restarts" or "no hive"."""
        replies, tools = self.replies(kind), [search] if "tool" in kind else []
        folder = shutil.copytree(self._folder, new_folder() / "copy")
        with providers.ProviderServer(lambda _: next(replies)) as server:
            model, questions = server.model(api), iter(self.questions)
            for _ in range(TURNS if setup == "restarts" else 1):
                with self._open(folder, max_tokens=30_000 if kind == LARGE else 8000) as hive:
                    graph = build(setup, hive, model, tools)
                    for question in islice(questions, 1 if setup == "restarts" else TURNS):
                        ask(graph, question, "new", USER)
        return score(server.requests)


def build(setup, hive, model, tools):
    if setup != "no hive":
        return providers.build("agent" if setup == "restarts" else setup, hive, model, tools)
    middleware, saver = [providers.caching_middleware(model)], InMemorySaver()
    return create_agent(
        model, tools, system_prompt=SYSTEM, middleware=middleware, checkpointer=saver
    )


def cell(usages):
    usages = list(usages)
    total = sum(usages, Usage())
    shares = sorted(f"{usage.share:.0%}" for usage in usages)
    spread = f", from {shares[0]} to {shares[-1]}" if len(usages) > 1 else ""
    return f"{total.share:.0%}{spread} ({total.cost / len(usages) / TURNS:,.0f})"


def report_chats(data):
    cases = [(name, chats, "as recorded") for name, chats in data.items()]
    name, chats, _ = cases[0]
    cases += [
        (name, chats[:1], kind) for kind in ("long answers", "a tool call in each turn", LARGE)
    ]
    setups = ("agent", "restarts", "no hive")
    rows = [
        [f"{name}, {kind}", *(cell(c.usage("claude", s, kind) for c in chats) for s in setups)]
        for name, chats, kind in cases
    ]
    report("Cached share (and a turn's cost in uncached tokens), on Claude", ["", *setups], rows)


def report_setups(name, chat):
    shares = {pair: f"{chat.usage(*pair).share:.0%}" for pair in providers.combinations()}
    rows = [
        [
            api,
            *(shares.get((api, setup), "") for setup in providers.SETUPS),
            f"{chat.usage(api, 'deepagents', LARGE).share:.0%}",
        ]
        for api in providers.APIS
    ]
    headings = ["", *providers.SETUPS, f"deepagents, {LARGE}"]
    report(f"Cached share of the first chat of {name}", headings, rows)


def has_chats(users):
    return len(set(users[0]["speakers"][-2 * TURNS :])) == 2 and len(users) >= USERS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    os.environ.pop("HIVEMEM_TOKENIZER", None)  # The default counts tokens exactly.
    paths = parser.parse_args().data
    sets = {path.stem.removesuffix("-dev"): json.loads(path.read_bytes()) for path in paths}
    data = {name: [*map(Chat, users[:USERS])] for name, users in sets.items() if has_chats(users)}
    report_chats(data)
    name, chats = next(iter(data.items()))
    report_setups(name, chats[0])


if __name__ == "__main__":
    main()
