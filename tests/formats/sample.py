"""Writes the sample of this version's format: `python -m tests.formats.sample`.

A released sample never changes. `test_samples.py` says what each holds.
"""

import re
import subprocess
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langchain_hivemem import (
    Hive,
    HiveChatMessageHistory,
    HiveSaver,
    MessageWindow,
    Notes,
    TaskMemory,
)
from langchain_hivemem.database.migrations import FORMAT
from tests.checkpoints.graphs import CHANNELS, chat_graph, on, say
from tests.support import environment
from tests.support.models import ScriptedModel, call
from tests.support.servers import Postgres, find_program

TODAY = datetime(2026, 3, 2, 9, tzinfo=UTC)
TABLE = "Ort;Betrag\nKöln;1.200,50\nUlm;99,50\n"
HISTORY = [
    HumanMessage("Hello \0", id="h", additional_kwargs={"on": TODAY.date(), "raw": b"\xff"}),
    AIMessage("", id="a", tool_calls=[{"name": "look", "args": {"n": 1}, "id": "c"}]),
]


def open_saver(location, *, days_ago=0, **options):
    moment = TODAY - timedelta(days=days_ago)
    return HiveSaver(location, lookback_days=2, clock=lambda: moment, **options)


def cipher():
    return EncryptedSerializer.from_pycryptodome_aes(key=b"0123456789abcdef")


def write(location):
    for channel in CHANNELS:
        for days_ago, text in [(9, "old"), (1, "look"), (0, "ask")]:
            with open_saver(location, days_ago=days_ago, history_key=channel) as saver:
                say(chat_graph(saver, channel), text, on(channel, user_id="u1"))
    with open_saver(location, history_key="long") as saver:
        for turn in range(25):
            say(chat_graph(saver), str(turn), "long")
        saver.prune(["long"])
    with open_saver(location, history_key="secret", serde=cipher()) as saver:
        say(chat_graph(saver), "hidden", "encrypted")
    with HiveChatMessageHistory("session", location) as history:
        history.add_messages(HISTORY)
    with Notes(
        location, project="next.js", author="backend", session="s", clock=lambda: TODAY
    ) as n:
        old = n.remember("Sessions live in PostgreSQL", type="decision")
        fields = {"reason": "They expire", "alternatives": ["Files: slow"], "supersedes": old.id}
        n.remember("Sessions live in Redis", type="decision", **fields)
        Notes(n.store, project="next.js", author="bot", user_id="u1").remember("我们用缓存")
        n.store.put(("users", "u1"), "drink", {"text": "Black tea", "cups": 3})
        n.search("logins", mode="semantic")
    with TaskMemory(location, clock=lambda: TODAY) as memory:
        memory.put(TABLE.encode("cp1252"), media_type="text/csv; charset=cp1252")
        memory.put(b"\0\xff", off_prompt=True, user_id="u1")
    write_since_format_2(location)


def open_hive(location, **options):
    window = MessageWindow(capacity=6, summarizer=ScriptedModel(script=lambda _: "They counted."))
    return Hive(location, project="two", window=window, clock=lambda: TODAY, **options)


def agent_under(hive, model):
    return create_agent(model, checkpointer=hive.saver, middleware=hive.middleware())


def summarized_history(location):
    window = MessageWindow(capacity=4, summarizer=ScriptedModel(script=["They counted."] * 9))
    options = {"user_id": "u2", "retention": timedelta(days=36_500), "clock": lambda: TODAY}
    return HiveChatMessageHistory("of u2", location, window=window, **options)


def write_since_format_2(location):
    def save_notes(prompt):
        return call("save_notes", notes=[{"text": "The user keeps bees", "type": "fact"}])

    with open_hive(location, llm=ScriptedModel(script=save_notes)) as hive:
        agent = agent_under(hive, ScriptedModel(script=lambda _: "Noted."))
        for text in ["I keep bees", *(f"Count {n}" for n in range(5))]:
            agent.invoke({"messages": [text]}, on("two"), context={"user_id": "u2"})
        agent.invoke({"messages": ["I keep wasps"]}, on("passing", user_id="u2", temporary=True))
        Notes(hive.store, project="two", author="a", user_id="u2").remember("Brief", pinned=True)
        assert hive.saver.search("insects", user_id="u2")
    with TaskMemory(location, name="two", clock=lambda: TODAY) as memory:
        page = "<html><title>Hives</title><table><tr><th>n<tr><td>2<tr><td>3</table></html>"
        memory.sql(memory.put(page, user_id="u2"), "SELECT * FROM data")
    with summarized_history(location) as history:
        history.add_messages([(role, str(n)) for n in range(5) for role in ("human", "ai")])
        assert "They counted." in history.messages[0].text


def main(target):
    with tempfile.TemporaryDirectory() as scratch, Postgres() as server:
        environment.isolate(scratch)
        write(folder := Path(scratch) / "sample")
        write(url := server.create_database())
        command = [find_program("pg_dump", "postgresql"), "--inserts", "--no-owner", url]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        target.mkdir()
        (target / "hivemem.db").write_bytes((folder / "hivemem.db").read_bytes())
        (target / "postgres.sql").write_text(
            re.sub(r"^(--.*|\\.*|SET .*|)\n", "", dump, flags=re.M)
        )


if __name__ == "__main__":
    main(Path(__file__).with_name(str(FORMAT)))
