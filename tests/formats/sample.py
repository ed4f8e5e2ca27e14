"""Writes the sample of this version's format: `python -m tests.formats.sample`.

A released sample never changes. `test_samples.py` says what each holds. Since format 3, the folder
`encrypted` has the same records in an encrypted location.
"""

import os
import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langchain_hivemem import (
    Hive,
    HiveChatMessageHistory,
    HiveSaver,
    MessageWindow,
    Notes,
    TaskMemory,
)
from langchain_hivemem.core import lifecycle
from langchain_hivemem.database.migrations import FORMAT
from tests.checkpoints.graphs import CHANNELS, chat_graph, on, say
from tests.support import environment
from tests.support.chats import ask, ask_chain, build_chain, build_graph
from tests.support.models import ScriptedModel, call
from tests.support.servers import Postgres, find_program

TODAY = datetime(2026, 3, 2, 9, tzinfo=UTC)
KEY = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="
ACME = {"user_id": "u3", "tenant_id": "acme"}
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
    write_since_format_3(location)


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


def open_hive_3(location, **options):
    memory = TaskMemory(location, name="three")
    return Hive(project="three", task_memory=memory, clock=lambda: TODAY, **options)


def acme_notes(hive, user_id=None):
    return Notes(hive.store, project="three", author="a", user_id=user_id, tenant_id="acme")


def in_acme(thread_id, **more):
    return on(thread_id, **ACME | more)


def source_with(*names):
    """Return a saver that has a thread of each name, whose user has the same name."""
    source = HiveSaver(":memory:", clock=lambda: TODAY)
    for name in names:
        say(chat_graph(source), "Hello", in_acme(name, user_id=name))
    return source


def write_since_format_3(location):
    for step in (write_tenants, write_summary, write_copies, write_queue, write_deletions):
        step(location)


def write_tenants(location):
    """Write each kind of record in a tenant, with every column that format 3 added."""
    with open_hive_3(location) as hive:
        graph, model = chat_graph(hive.saver), ScriptedModel(script=lambda _: "Noted.")
        say(graph, "I moved to Porto.", in_acme("renamed"))
        hive.saver.rename_thread("renamed", "The move", **ACME)
        say(graph, "ask", in_acme("paused"))
        say(graph, "I moved to Oslo.", in_acme("of globex", tenant_id="globex"))
        for user in ("first", "second"):
            say(chat_graph(HiveSaver(location)), "Hello", in_acme("group", user_id=user))
        chain = build_chain(hive, model)
        ask_chain(chain, "I swim in the Douro.", "chain", "u3", tenant_id="acme")
        ask_chain(chain, "I swim in secret.", "temporary", "u3", tenant_id="acme", temporary=True)
        ask_chain(chain, "I am a visitor.", "of a visitor", None, thread_id="visit")
        acme_notes(hive, "u3").remember("Lives in Porto")
        acme_notes(hive).remember("The office is in Braga")
        put = RunnableLambda(hive.task_memory.put)
        put.invoke("A lease", in_acme("renamed"))
        put.invoke("A ticket", on("visit", history_key="kiosk"))


def write_summary(location):
    window = MessageWindow(capacity=4, summarizer=ScriptedModel(script=lambda _: "They waited."))
    with open_hive_3(location, window=window, recall_tokens=0) as hive:
        graph = build_graph(hive, ScriptedModel(script=lambda _: "Noted."))
        for number in range(4):
            ask(graph, f"Wait {number}", "wrapped", "waiting", tenant_id="acme")


def write_copies(location):
    """Forget three turns, and copy another turn into a thread and a session."""
    with open_hive_3(location, lookback_days=1) as hive:
        who = {"user_id": "copying", "tenant_id": "acme"}
        chat = hive.wrap(ScriptedModel(script=lambda _: "Noted."))
        for thread, channel in [("with ids", "add_messages"), ("without ids", "operator.add")]:
            config = on(thread, **who, history_key=thread)
            say(chat_graph(hive.saver, channel), "My PIN is 4821.", config)
            reply = chat.invoke("What is my PIN?", on(None, **who, history_key=thread))
            assert hive.forget(reply.response_metadata["hivemem"]["recalled"], **who) == 1
        hive.history("with a PIN", **who).add_messages(["My PIN is 4821."])
        assert hive.forget([hive.saver.messages("with a PIN")[0].id], **who) == 1
        say(chat_graph(hive.saver), "I play the oboe.", on("original", **who))
        assert "I play the oboe." in say(chat_graph(hive.saver), "Hello", on("replaying", **who))
        [search] = [tool for tool in hive.tools() if tool.name == "search_conversations"]
        request = call("search_conversations", query="oboe")
        result = search.invoke(request.tool_calls[0], on(None, **who))
        hive.history("quoting", **who).add_messages(["Search.", request, result])


def write_queue(location):
    def fail(_):
        raise ConnectionError("the turn stays in the learning queue")

    with open_hive_3(location, llm=ScriptedModel(script=fail)) as hive:
        graph = build_graph(hive, ScriptedModel(script=lambda _: "Noted."))
        for thread in ("to learn", "to forget"):
            ask(graph, f"I have a cat {thread}.", thread, "learning", tenant_id="acme")


def write_deletions(location):
    """Delete and erase, index what is left, and stop a last deletion after its first step."""
    with open_hive_3(location) as hive:
        hive.saver.import_from(source_with("imported"))
        hive.delete_thread("imported")
        hive.delete_user("erased", tenant_id="acme")
        say(chat_graph(hive.saver), "Hello", in_acme("half deleted", user_id="leaving"))
        hive.history("half deleted", user_id="leaving", tenant_id="acme").add_messages(["Hello"])
        hive.task_memory.put("Hello", user_id="leaving", tenant_id="acme")
        acme_notes(hive, "leaving").remember("Hello")
        assert hive.explain("Where do I live?", **ACME).text
        leaving = lifecycle.of_user("leaving", "acme")
        for dataset in hive._user_datasets([]):
            # The store marks only the items that do not fit in one transaction.
            with (
                patch("langchain_hivemem.search.index._delete_first", return_value=0),
                dataset.storage.database.write(dataset.lock) as tx,
            ):
                where, parameters = dataset.where(tx, leaving)
                sql = f"SELECT {dataset.key_column} FROM {dataset.table} WHERE {where}"
                if keys := [key for (key,) in tx.all(sql, *parameters)]:
                    dataset.mark_deleted(tx, leaving, keys)


def save(target, folder, url):
    """Write the records to a new folder and a new database, and save both in `target`."""
    write(folder)
    write(url)
    command = [find_program("pg_dump", "postgresql"), "--inserts", "--no-owner", url]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    target.mkdir()
    with closing(sqlite3.connect(folder / "hivemem.db")) as connection:
        connection.execute("VACUUM INTO ?", [str(target / "hivemem.db")])
    (target / "postgres.sql").write_text(re.sub(r"^(--.*|\\.*|SET .*|)\n", "", dump, flags=re.M))


def main(target):
    with tempfile.TemporaryDirectory() as scratch, Postgres() as server:
        environment.isolate(scratch)
        save(target, Path(scratch) / "plain", server.create_database())
        os.environ["HIVEMEM_ENCRYPTION_KEY"] = KEY
        save(target / "encrypted", Path(scratch) / "encrypted", server.create_database())


if __name__ == "__main__":
    main(Path(__file__).with_name(str(FORMAT)))
