"""Erasing, exporting and expiring, across all the parts."""

import json
import shutil
import stat
import zipfile
from datetime import timedelta

import pytest
from langchain.agents import create_agent
from langgraph.config import get_store
from langgraph.runtime import RunControl

from langchain_hivemem import Hive, HiveChatMessageHistory, HiveMemError, HiveStore, Notes
from langchain_hivemem.database import Database
from tests.checkpoints.graphs import on
from tests.support.embeddings import WordEmbeddings
from tests.support.files import files_holding
from tests.support.models import ScriptedModel, call
from tests.support.processes import hivemem

EVERYTHING = {"threads": 1, "histories": 1, "artifacts": 1, "notes": 1, "items": 1}
NOTHING = dict.fromkeys(EVERYTHING, 0)


def open_hive(location, **options):
    store = HiveStore(location, index={"embed": WordEmbeddings()}, **options)
    return Hive(notes=Notes(store, project="shop"), **options)


def run(hive, location, user, word, meanwhile=lambda: None, thread=None, **options):
    """Store `word` in every part, in one run. `meanwhile` happens while it waits for the model."""

    def fetch() -> str:
        """Fetch the file."""
        get_store().put(("memories", user), "key", {"text": f"item {word}"})
        HiveChatMessageHistory(f"of {user}", location).add_user_message(f"history {word}")
        return f"artifact {word} " * 3000

    def first(prompt):
        meanwhile()
        return call("fetch")

    model = ScriptedModel(script=[first, call("remember_note", text=f"note {word}"), "Done."])
    agent = create_agent(
        model, [fetch], checkpointer=hive.saver, store=hive.store, middleware=hive.middleware()
    )
    config, context = on(thread or f"of {user}"), {"user_id": user}
    state = agent.invoke({"messages": [f"thread {word}"]}, config, context=context, **options)
    assert state["messages"][-1].text == "Done."


def erase(hive, user):
    return hive.delete_user(user, namespaces=[("memories", user)])


@pytest.fixture
def vacuums(monkeypatch):
    seen, scrub = [], Database.scrub

    def counted(self, *, require_vacuum=False):
        seen.extend([self] * require_vacuum)
        scrub(self, require_vacuum=require_vacuum)

    monkeypatch.setattr(Database, "scrub", counted)
    return seen


def test_an_export_holds_what_an_erase_deletes_and_nothing_of_others(location, tmp_path, vacuums):
    hive = open_hive(location)
    run(hive, location, "u1", "marmalade")
    run(hive, location, "u2", "porridge")
    assert hive.saver.search("marmalade", user_id="u1")

    assert (
        hive.export_user("u1", tmp_path / "u1.zip", namespaces=[("memories", "u1")]) == EVERYTHING
    )
    assert erase(hive, "u1") == EVERYTHING

    with zipfile.ZipFile(tmp_path / "u1.zip") as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    [artifact] = map(json.loads, files["artifacts.jsonl"].splitlines())
    assert files[artifact["file"]] == "artifact marmalade " * 3000
    for name, kind in [
        ("threads", "thread"),
        ("histories", "history"),
        ("notes", "note"),
        ("items", "item"),
    ]:
        assert f"{kind} marmalade" in str([*map(json.loads, files[f"{name}.jsonl"].splitlines())])
    assert "porridge" not in str(files)
    assert stat.S_IMODE((tmp_path / "u1.zip").stat().st_mode) == 0o600
    assert len(vacuums) == 1
    assert [found.thread_id for found in hive.saver.search("thread marmalade")][:1] == ["of u2"]
    if not isinstance(location, str):
        assert files_holding(location, "marmalad") == []
        assert files_holding(location, "porridge")
    assert (erase(hive, "u1"), erase(hive, "u2")) == (NOTHING, EVERYTHING)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_run_in_progress_stores_nothing_and_a_later_one_does(location, durability, tmp_path):
    hive, control = open_hive(location), RunControl()
    other = open_hive(location)
    options = {"durability": durability, "control": control}

    run(hive, location, "u1", "marmalade", lambda: erase(other, "u1"), **options)

    assert hive.export_user("u1", tmp_path / "u1.zip", namespaces=[("memories", "u1")]) == NOTHING
    run(hive, location, "u1", "porridge", **options)
    assert erase(hive, "u1") == EVERYTHING


def test_an_erase_vacuums_only_if_the_user_had_data(folder, vacuums):
    hive = open_hive(folder)
    hive.task_memory.delete(hive.task_memory.put("text", user_id="u1"))
    assert (hive.delete_user("unknown"), len(vacuums)) == (NOTHING, 0)
    assert (hive.delete_user("u1"), len(vacuums)) == (NOTHING, 1)
    assert (hive.delete_user("u1"), len(vacuums)) == (NOTHING, 1)


def test_an_erase_removes_the_text_of_items_that_were_deleted_earlier(folder):
    hive = open_hive(folder)
    hive.store.put(("memories", "u1"), "key", {"text": "marmalade"})
    hive.store.delete(("memories", "u1"), "key")
    assert erase(hive, "u1") == NOTHING
    assert files_holding(folder, "marmalad") == []


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_thread_that_is_deleted_during_its_run_is_not_learned_from(folder, durability):
    def delete_this_thread() -> str:
        """Delete the thread."""
        hive.saver.delete_thread("chat")
        return "Deleted."

    def chat(text, *replies):
        model = ScriptedModel(script=list(replies))
        options = {"checkpointer": hive.saver, "middleware": hive.middleware()}
        agent = create_agent(model, [delete_this_thread], **options)
        agent.invoke({"messages": [text]}, on("chat", user_id="u1"), durability=durability)

    llm = ScriptedModel(script=lambda _: call("save_notes", notes=[]))
    store = HiveStore(folder, index=False)
    with Hive(notes=Notes(store, project="shop"), llm=llm) as hive:
        chat("Hello", "Hi.")
        chat("I like marmalade", call("delete_this_thread"), "Done.")
        chat("I like porridge", "Noted.")
    assert ("marmalade" in str(llm.prompts), "porridge" in str(llm.prompts)) == (False, True)


def test_with_no_room_to_vacuum_the_rows_are_deleted_and_a_retry_vacuums(
    folder, monkeypatch, vacuums
):
    hive = open_hive(folder)
    run(hive, folder, "u1", "marmalade")
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 0))
        with pytest.raises(HiveMemError, match=r"rows were deleted, .* VACUUM failed"):
            erase(hive, "u1")
    assert (erase(hive, "u1"), len(vacuums)) == (NOTHING, 2)
    assert files_holding(folder, "marmalad") == []


def test_the_command_warns_about_other_namespaces_and_erases_them_when_asked(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("HIVEMEM_LOCATION", str(folder))
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    run(Hive(project="shop"), folder, "u1", "marmalade")
    listed = "1 thread, 1 history, 1 artifact and 1 note"

    exported = hivemem("export-user", "u1", tmp_path / "u1.zip")
    done = hivemem("erase", "u1", "--yes")

    assert (exported.stdout, done.stdout) == (
        f"Exported {listed} to {tmp_path / 'u1.zip'}.\n",
        f"Erased {listed}.\n",
    )
    assert all("--namespace memories.u1" in one.stderr for one in (exported, done))
    again = hivemem("erase", "u1", "--namespace", "memories.u1", "--yes")
    assert (again.stdout.endswith("and 1 item.\n"), again.stderr) == (True, "")


@pytest.mark.parametrize("namespaces", [("memories", "u1"), [()], "memories", [("a.b",)], None])
def test_a_prefix_that_could_delete_others_items_is_refused(namespaces):
    hive = open_hive(":memory:")
    hive.store.put(("memories", "u2"), "key", {})
    with pytest.raises(ValueError, match="namespace"):
        hive.delete_user("u1", namespaces=namespaces)
    assert hive.store.get(("memories", "u2"), "key")


def test_an_export_that_cannot_be_written_leaves_nothing(tmp_path):
    with pytest.raises(HiveMemError, match="cannot write"):
        open_hive(":memory:").export_user("u1", tmp_path / "missing" / "u1.zip")
    assert list(tmp_path.iterdir()) == []


def test_an_export_does_not_replace_the_database(folder):
    with open_hive(folder) as hive, pytest.raises(ValueError, match="a location's database"):
        hive.export_user("u1", folder / "hivemem.db")


def test_expire_deletes_what_is_idle_and_keeps_notes(location, clock):
    hive = open_hive(location, clock=clock)
    run(hive, location, "u1", "marmalade")
    HiveChatMessageHistory("old", location, clock=clock).add_user_message("Hello")
    clock.advance(days=31)
    run(hive, location, "u2", "porridge")

    assert hive.expire(timedelta(days=30)) == {"threads": 1, "histories": 1, "artifacts": 1}

    assert {found.thread_id for found in hive.saver.search("thread")} == {"of u2"}
    assert erase(hive, "u1")["notes"] == 1
