"""A part that is passed to a `Hive` follows its rules, and visitors are kept apart."""

import subprocess
from datetime import timedelta
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver

from langchain_hivemem import Hive, HiveSaver, MessageWindow, Notes, TaskMemory
from langchain_hivemem.messages.turns import HANDLE
from tests.checkpoints.graphs import chat_graph, on, say
from tests.support.models import ScriptedModel, call
from tests.support.processes import hivemem
from tests.together.test_forgetting import report
from tests.together.test_hive import ORDER, QUESTION, Chat


@pytest.fixture(autouse=True)
def settings(monkeypatch, folder):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    monkeypatch.setenv("HIVEMEM_LOCATION", str(folder))


def test_a_given_saver_checks_owners_and_requires_a_user():
    saver = HiveSaver()
    graph = chat_graph(saver)  # It is compiled before the hive exists.
    chat = Chat(Hive(project="p", require_user=True, saver=saver))
    chat.say(ORDER, "t", "ada")
    with pytest.raises(PermissionError, match="does not belong"):
        chat.say("Hello", "t", "bob")
    with pytest.raises(PermissionError, match="require_user"):
        say(graph, "Hello", "other")


def test_hives_with_given_savers_keep_their_projects_apart():
    hr, shop = (Chat(Hive(project=project, saver=HiveSaver())) for project in ("hr", "shop"))
    hr.say(ORDER, "a", "ada")
    assert "ZX" not in shop.say(QUESTION, "b", "ada")
    assert "ZX" in hr.say(QUESTION, "c", "ada")


@pytest.mark.parametrize(
    ("option", "value", "part", "make"),
    [
        ("project", "b", "notes", lambda: Notes(project="a")),
        ("project", "b", "saver", lambda: Hive(project="a").saver),
        ("history_key", "b", "saver", lambda: HiveSaver(history_key="a")),
        ("lookback_days", 2, "saver", lambda: HiveSaver(lookback_days=1)),
        ("max_tokens", 8000, "window", lambda: MessageWindow(max_tokens=4000)),
    ],
)
def test_an_option_that_contradicts_a_parts_is_an_error(option, value, part, make):
    with pytest.raises(
        ValueError, match=f"hive has {option}={value!r}, but its {part} has {option}="
    ):
        Hive(**{option: value, part: make()})


def test_a_part_takes_the_hives_options_where_it_has_none(clock):
    parts = {"saver": HiveSaver(), "notes": Notes(), "task_memory": TaskMemory()}
    options = {"lookback_days": 1, "retention": timedelta(days=3), "max_tokens": 3000}
    hive = Hive(project="p", window=MessageWindow(max_images=1), clock=clock, **options, **parts)
    chat = Chat(hive, lambda _: "A long reply. " * 200)
    for turn in range(8):
        chat.say(f"Turn {turn}", turn, "ada")
    hive.task_memory.put("text")
    assert chat.report["dropped"] > 0
    assert chat.report["tokens"] <= 3000
    assert hive.notes.remember("Stays").project == "p"
    clock.advance(days=4)
    assert (hive.saver.threads(), hive.task_memory.artifacts()) == ([], [])


def test_the_first_run_warns_of_threads_with_no_history_key_and_a_command_assigns_one():
    say(chat_graph(HiveSaver()), ORDER, on("old", user_id="ada"))
    chat = Chat(Hive(project="my shop", saver=HiveSaver()))
    with pytest.warns(UserWarning, match="hivemem assign --all --history-key 'my shop'"):
        assert "ZX" not in chat.say(QUESTION, "a", "ada")
    assert hivemem("assign", "--all", "--user", "ada").returncode == 2
    assert hivemem("assign", "--all", "--history-key", "my shop").stdout == "Assigned 1 thread.\n"
    assert "ZX" in chat.say(QUESTION, "b", "ada")


# Visitors


@pytest.mark.parametrize(("options", "is_shared"), [({}, False), ({"history_key": "me"}, True)])
def test_a_visitors_note_and_handle_reach_others_only_if_threads_are_linked(options, is_shared):
    hive = Hive(project="p", **options)
    script = [call("remember_note", text=ORDER), call("report"), "Done."]
    prompt = Chat(hive, script, [report]).say("Hello", "first")
    assert ("Not saved" in prompt) != is_shared
    for handle, opens_everywhere in [
        (HANDLE.search(prompt)[0], is_shared),
        (hive.task_memory.put(report()), True),
    ]:
        for thread, user in [("first", None), (uuid4(), None), (uuid4(), "bob")]:
            chat = Chat(hive, [call("memory_read", handle=handle), ""])
            chat.say(QUESTION, thread, user)
            opens = "A line" in chat.state["messages"][-2].text
            assert opens == (opens_everywhere or thread == "first")
    assert ("ZX" in chat.prompt) == is_shared


def test_a_visitors_tool_can_neither_save_a_note_nor_reach_another_visitors_thread():
    hive = Hive(project="p")

    def look() -> str:
        """Look around."""
        for refused in (
            lambda: hive.notes.remember("Mine"),
            lambda: Notes(hive.store, project="p").remember("Mine"),
            lambda: hive.saver.messages("first"),
        ):
            with pytest.raises(PermissionError):
                refused()
        hive.saver.delete_thread("first")
        return str([thread.thread_id for thread in hive.saver.threads()])

    Chat(hive).say(ORDER, "first")
    chat = Chat(hive, [call("look"), ""], [look])
    state = chat.agent.invoke({"messages": ["Go"]}, on("second"), durability="sync")
    assert state["messages"][2].text == "['second']"
    assert len(hive.saver.threads()) == 2


def test_notes_alone_learn_no_facts_about_a_person_who_has_no_user_id():
    learned = [{"text": "Is pregnant", "type": "fact"}, {"text": "Use DHL", "type": "decision"}]
    with Notes(project="p") as notes:
        middleware = notes.middleware(llm=ScriptedModel(script=[call("save_notes", notes=learned)]))
        create_agent(ScriptedModel(script=["OK"]), middleware=[middleware]).invoke(
            {"messages": ["I am pregnant, and we use DHL"]}
        )
    assert [(n.text, n.author) for n in Notes(project="p").history()] == [("Use DHL", "agent")]


def test_the_store_hides_other_users_notes_from_a_run():
    hive = Hive(project="p")
    notes = {
        user: Notes(hive.store, project="p", user_id=user).remember(user) for user in ("ada", "bob")
    }
    theirs = ("user_notes", "ada", "p")

    def look() -> str:
        """Look around."""
        assert hive.store.get(theirs, notes["ada"].id) is None
        assert hive.store.list_namespaces() == [("user_notes", "bob", "p")]
        for refused in (
            lambda: hive.store.delete(theirs, "k"),
            lambda: hive.store.delete_namespace(theirs[:1]),
        ):
            with pytest.raises(PermissionError):
                refused()
        return str([item.value["text"] for item in hive.store.search((), query="ada bob")])

    assert "['bob']" in Chat(hive, [call("look"), ""], [look]).say("Go", "t", "bob")
    assert len(hive.store.search(())) == 2


def test_erasing_one_part_in_a_run_affects_only_that_part(location):
    hive = Hive(location, project="p", saver=HiveSaver(location, cache_mb=0))

    def erase_notes() -> str:
        """Erase the user's notes."""
        hive.notes.delete_user("ada")
        hive.store.put(("audit",), "erased", {"user": "ada"})
        hive.notes.remember("Too late")
        return report()

    Chat(hive, [call("erase_notes"), "Done."], [erase_notes]).say("Go", "t", "ada")
    assert hive.store.list_namespaces() == [("audit",)]
    assert (len(hive.saver.messages("t")), len(hive.task_memory.artifacts())) == (4, 1)


# Threads of several users, and of none


@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_thread_of_several_users_is_recalled_to_none_and_named_when_one_is_erased(
    tmp_path, is_migrated
):
    with SqliteSaver.from_conn_string(str(tmp_path / "old.db")) as old:
        graph = chat_graph(old if is_migrated else HiveSaver(history_key="p"))
        say(graph, "Hello", on("group", user_id="ann"))
        say(graph, ORDER, on("group", user_id="bob"))
        say(graph, "Hello", on("orphan", user_id=uuid4()))
    if is_migrated:
        warnings = hivemem("migrate", tmp_path / "old.db", "--history-key", "p").stderr
        assert "several users wrote to the threads 'group'" in warnings
        assert "no owner: 'orphan'" in warnings
        assert "hivemem assign THREAD_ID --user ID" in warnings

    hive = Hive(project="p", lookback_days=1)
    for user in ("ann", "bob"):
        assert "ZX" not in Chat(hive).say(QUESTION, user, user)
        assert not any("ZX" in found.passage for found in hive.saver.search("order", user_id=user))
    for user in ("bob", "ann"):
        assert "'group'" in hivemem("erase", user, "--yes").stderr


# Projects


def test_a_repository_that_gets_a_remote_is_told_how_to_keep_its_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(repository := tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    with Hive() as hive:
        hive.notes.remember("Sessions live in Redis")
        Chat(hive, [call("remember_note", text="Likes tea"), ""]).say(ORDER, "t", "ada")
    subprocess.run(["git", "remote", "add", "origin", "git@example.com:acme/shop.git"], check=True)

    command = f"hivemem rename-project {repository.name} example.com/acme/shop"
    assert command in hivemem("history").stderr
    with pytest.warns(UserWarning, match=command):
        Hive().close()
    assert hivemem(*command.split()[1:]).stdout.startswith("Moved 2 notes and 1 thread")

    prompt = Chat(Hive()).say(QUESTION, "new", "ada")
    assert all(text in prompt for text in ("Redis", "Likes tea", "ZX"))
    assert hivemem(*command.split()[1:]).returncode == 1
