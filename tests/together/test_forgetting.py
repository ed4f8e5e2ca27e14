"""Deleting a thread and forgetting a turn, across the parts."""

import re
import sqlite3
import threading
from dataclasses import replace

import pytest
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode

from langchain_hivemem import Hive, HiveSaver, Notes
from langchain_hivemem.utils.compression import decompress
from tests.checkpoints.graphs import CHANNELS, chat_graph, on, say, shown, state_with, texts
from tests.support.models import ScriptedModel, call
from tests.support.processes import hivemem
from tests.together.test_hive import Chat

DRUG = "I take lamotrigine every morning."
QUESTION = "Do I take any medication?"


@pytest.fixture(autouse=True)
def keyword_search_only(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")


@pytest.fixture
def hive(folder):
    with Hive(folder, project="clinic") as hive:
        yield hive


def notes_of(hive, user="ada"):
    return Notes(hive.store, project="clinic", user_id=user)


def every_state(graph, thread):
    return str([state.values for state in graph.get_state_history(on(thread))])


def remember(hive, thread, said=DRUG, text="Takes lamotrigine"):
    Chat(hive, [call("remember_note", text=text), "Noted."]).say(said, thread, "ada")
    return next(note for note in notes_of(hive).history() if note.text == text)


def cipher():
    return EncryptedSerializer.from_pycryptodome_aes(key=b"0" * 16)


# Replayed copies


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("removal", ["delete", "forget"])
@pytest.mark.parametrize("channel", CHANNELS)
def test_copies_leave_every_checkpoint_and_the_thread_continues(
    location, channel, removal, durability
):
    with Hive(location, project="p", lookback_days=1) as hive:
        graph = chat_graph(hive.saver, channel)
        for thread, text in [("a", "PIN 7731"), ("b", "kept"), ("c", "one"), ("c", "two")]:
            graph.invoke(
                {"messages": [HumanMessage(text, id=text)]}, on(thread), durability=durability
            )
        hive.saver.copy_thread("c", "copy")
        assert "7731" in every_state(graph, "c")

        with Hive(location, project="p") as other:
            other.delete_thread("a") if removal == "delete" else other.forget(["PIN 7731"])

        assert say(graph, "three", "c")[::2] == ["kept", "one", "two", "three"]
        hive.saver.prune(["b"])
        for thread in ("b", "c", "copy", "new"):
            assert "7731" not in every_state(graph, thread) + str(shown(graph, thread))
        assert ("PIN 7731" in texts(hive.saver.messages("a"))) == (removal == "forget")


def test_a_copy_and_its_edit_leave_the_stored_bytes(folder):
    with HiveSaver(folder, lookback_days=1, history_key="k") as saver:
        graph = chat_graph(saver)
        say(graph, "PIN 7731", "a")
        say(graph, "hello", "b")
        copy = graph.get_state(on("b")).values["messages"][0]
        graph.update_state(on("b"), {"messages": [HumanMessage("Edited 7731", id=copy.id)]})
        saver.delete_thread("a")
    rows = sqlite3.connect(folder / "hivemem.db").execute("SELECT body FROM checkpoint_blocks")
    stored = str([decompress(body) for (body,) in rows])
    assert "hello" in stored
    assert "7731" not in stored


def test_copies_in_an_encrypted_thread_are_removed_without_the_key(location):
    saver = HiveSaver(location, lookback_days=1, history_key="k", serde=cipher())
    graph = chat_graph(saver)
    for thread, text in [("a", "PIN 7731"), ("b", "kept"), ("c", "one")]:
        say(graph, text, thread)
    HiveSaver(location).delete_thread("a")
    assert say(graph, "two", "c")[::2] == ["kept", "one", "two"]
    assert "7731" not in every_state(graph, "c")


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("channel", CHANNELS)
def test_a_run_in_progress_does_not_store_a_deleted_copy_again(location, channel, durability):
    saver = HiveSaver(location, lookback_days=1, history_key="k")

    def delete(state):
        thread = threading.Thread(target=HiveSaver(location).delete_thread, args=["a"])
        thread.start()
        thread.join()
        return {"messages": [AIMessage("deleted")]}

    builder = StateGraph(state_with(channel)).add_sequence([delete, ("next", lambda _: None)])
    graph = builder.add_edge(START, "delete").compile(checkpointer=saver)
    say(chat_graph(saver, channel), "PIN 7731", "a")
    graph.invoke({"messages": [HumanMessage("hello")]}, on("b"), durability=durability)
    assert shown(graph, "b") == ["hello", "deleted"]
    assert "7731" not in every_state(graph, "b")


@pytest.mark.parametrize("lookback_days", [None, 1])
def test_a_deletion_during_a_turn_reaches_its_next_prompt(folder, lookback_days):
    with Hive(folder, project="clinic", lookback_days=lookback_days) as hive:

        def delete() -> str:
            """Delete the first chat."""
            return str(hive.delete_thread("first", notes=True))

        remember(hive, "first")
        chat = Chat(hive, [call("delete"), "Done."], [delete])
        assert "lamotrigine" not in chat.say(QUESTION, "second", "ada")
        assert str(chat.model.prompts[0]).count("lamotrigine") >= 2


# Deleting a thread


def report() -> str:
    """Return a long report."""
    return "A line of the report.\n" * 900


@pytest.mark.parametrize("through", ["hive", "saver", "command"])
def test_deleting_a_thread_deletes_its_artifacts_and_keeps_its_notes(
    hive, folder, monkeypatch, through
):
    for thread in ("a", "b"):
        Chat(hive, [call("report"), "Done."], [report]).say("Report", thread, "ada")
    remember(hive, "a")
    if through == "hive":
        assert hive.delete_thread("a") == {"threads": 1, "histories": 0, "artifacts": 1, "notes": 0}
    elif through == "saver":
        hive.saver.delete_thread("a")
    else:
        monkeypatch.setenv("HIVEMEM_LOCATION", str(folder))
        assert hivemem("delete-thread", "a", "--user", "bob", "--yes").returncode == 1
        done = hivemem("delete-thread", "a", "--yes")
        assert done.stdout == "Deleted 1 thread, 1 artifact and 0 notes.\n"
    assert [len(hive.task_memory.artifacts(thread_id=thread)) for thread in "ab"] == [0, 1]
    assert len(notes_of(hive).history()) == 1


def test_deleting_a_thread_checks_its_owner_and_can_delete_its_notes(hive):
    remember(hive, "a")
    remember(hive, "b", "I row.", "Rows")
    with pytest.raises(PermissionError, match="does not belong to user 'bob'"):
        hive.delete_thread("a", user_id="bob", notes=True)
    assert hive.delete_thread("a", user_id="ada", notes=True)["notes"] == 1
    assert [note.text for note in notes_of(hive).history()] == ["Rows"]


def test_what_a_run_stores_after_its_thread_was_deleted_is_deleted_too(hive):
    def delete() -> str:
        """Delete this chat."""
        hive.delete_thread("a")
        return report()

    chat = Chat(hive, [call("delete"), "Done."], [delete])
    chat.agent.invoke({"messages": ["Go"]}, on("a", user_id="ada"), durability="sync")
    assert (hive.saver.threads(), hive.task_memory.artifacts()) == ([], [])


# Forgetting


@pytest.mark.parametrize("through", ["tool", "notes", "command"])
def test_forgetting_a_note_forgets_its_turn(hive, folder, monkeypatch, through):
    note = remember(hive, "first")
    Chat(hive).say("I take the bus to work.", "first", "ada")
    if through == "tool":
        chat = Chat(hive, [call("forget_note", id=note.id), "I forgot lamotrigine."])
        chat.say("Forget that I take lamotrigine", "second", "ada")
        assert chat.state["messages"][2].text.startswith(
            f"Forgot {note.id} and 1 turn of conversation."
        )
    elif through == "notes":
        assert notes_of(hive).forget(note.id)
    else:
        monkeypatch.setenv("HIVEMEM_LOCATION", str(folder))
        assert hivemem("forget", note.id, "--user", "ada").returncode == 0

    prompt = Chat(hive).say(QUESTION, "third", "ada")
    assert "lamotrigine" not in prompt
    assert "the bus" in prompt
    assert hive.saver.search("lamotrigine") == []
    assert DRUG in Chat(hive).say("Hello", "first", "ada")


@pytest.mark.parametrize("create", [{}, {"create": create_deep_agent}], ids=["agent", "deep agent"])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_model_forgets_what_recall_shows_and_is_told_of_close_matches(folder, create, durability):
    def forget_all(prompt):
        ids = re.findall(r"\[(m[\d.]+)\][^\n]*lamotrigine", prompt[-1].text)
        return call("forget_messages", ids=ids[:1]) if ids else "I forgot lamotrigine."

    with Hive(folder, project="clinic", max_tokens=30_000) as hive:
        remember(hive, "first")
        Chat(hive).say("I take my lamotrigine with tea.", "second", "ada")
        hive.saver.copy_thread("first", "copy")
        chat = Chat(hive, forget_all, **create)
        inputs = {"messages": ["Forget that I take lamotrigine"]}
        state = chat.agent.invoke(inputs, on("third", user_id="ada"), durability=durability)

        first, second = (message.text for message in state["messages"] if message.type == "tool")
        assert "close matches" in first
        assert second.endswith("1 turn of conversation.")
        assert (hive.saver.search("lamotrigine"), notes_of(hive).history()) == ([], [])


def test_a_model_cannot_forget_another_users_message(hive):
    Chat(hive).say(DRUG, "first", "ada")
    [found] = hive.saver.search("lamotrigine", limit=1)
    chat = Chat(
        hive,
        [
            call("forget_messages", ids=["m1.1"]),
            call("forget_messages", ids=[found.message.id]),
            "",
        ],
    )
    assert chat.say("Go", "second", "bob").count("there is no message") == 2
    assert hive.forget([found.message.id], user_id="bob") == 0
    assert [hive.forget([found.message.id], user_id="ada") for _ in range(2)] == [1, 0]


def test_forgetting_a_replayed_copy_forgets_its_original(folder):
    with Hive(folder, project="clinic", lookback_days=1) as hive:
        chat = Chat(hive)
        chat.say(DRUG, "first", "ada")
        chat.say("Hello", "second", "ada")
        assert hive.forget([chat.state["messages"][1].id]) == 1
        assert "lamotrigine" not in chat.say(QUESTION, "second", "ada")


def test_a_forgotten_turn_leaves_the_summary(folder):
    def summarize(prompt):
        return "The user takes lamotrigine." if "lamotrigine" in prompt[-1].text else "Small talk."

    with Hive(
        folder, project="clinic", max_tokens=3000, llm=ScriptedModel(script=summarize)
    ) as hive:
        chat = Chat(hive, lambda prompt: "The weather is mild again today. " * 20)
        chat.say(DRUG, "t", "ada")
        for turn in range(12):
            chat.say(f"How is the weather on day {turn}?", "t", "ada")
        assert "The user takes lamotrigine" in chat.prompt
        hive.forget([chat.state["messages"][0].id])
        prompt = chat.say(QUESTION, "t", "ada")
    assert "Small talk" in prompt
    assert "lamotrigine" not in prompt


def test_a_forgotten_turn_leaves_the_statements_that_a_summary_quotes(folder):
    llm = ScriptedModel(script=lambda _: "Small talk.")
    with Hive(folder, project="clinic", max_tokens=3000, llm=llm) as hive:
        chat = Chat(hive, lambda prompt: "The weather is mild again today. " * 20)
        chat.say(DRUG, "t", "ada")
        chat.say("I sail a Wayfarer from Oban to Mull with Ailsa.", "t", "ada")
        for turn in range(12):
            chat.say(f"How is the weather on day {turn}?", "t", "ada")
        assert f"User: {DRUG}" in chat.prompt
        hive.forget([chat.state["messages"][0].id])
        prompt = chat.say(QUESTION, "t", "ada")
    assert "User: I sail a Wayfarer" in prompt
    assert "lamotrigine" not in prompt


def test_a_note_that_was_said_twice_goes_with_its_last_turn(hive):
    remember(hive, "first")
    note = remember(hive, "second", "Lamotrigine is my medication.")
    hive.forget([hive.saver.messages("first")[0].id])
    assert notes_of(hive).get(note.id)
    hive.forget([hive.saver.messages("second")[0].id])
    assert notes_of(hive).get(note.id) is None


def test_a_learned_note_has_its_own_turn_and_an_older_one_forgets_only_the_best(hive):
    chat = Chat(hive)
    for text in ["I row on Sundays.", DRUG, "I keep bees."]:
        chat.say(text, "t", "ada")
    messages = chat.state["messages"]
    llm = ScriptedModel(script=[call("save_notes", notes=[{"text": "Takes lamotrigine"}])])
    [note] = notes_of(hive).learn(messages, llm=llm)
    assert (note.sources, note.author) == ((messages[2].id, messages[3].id), "agent")

    # Format 2 stored every message that the learner read.
    older = replace(note, sources=tuple(message.id for message in messages))
    notes_of(hive)._notebook.save_drafts([older])
    Chat(hive, [call("forget_note", id=note.id), ""]).say("Go", "other", "ada")
    found = hive.saver.search("row lamotrigine bees", limit=9)
    assert {r.message.text for r in found} == {"I row on Sundays.", "I keep bees.", "Noted."}


def test_a_turn_that_is_forgotten_while_it_is_being_learned_gives_no_note(folder):
    def learn(prompt):
        if "lamotrigine" not in prompt[-1].text:
            return call("save_notes", notes=[])
        hive.forget(["said"])
        return call("save_notes", notes=[{"text": "Takes lamotrigine"}])

    with Hive(folder, project="clinic", llm=(llm := ScriptedModel(script=learn))) as hive:
        inputs = {"messages": [HumanMessage(DRUG, id="said")]}
        Chat(hive).agent.invoke(inputs, on("t", user_id="ada"), durability="sync")
    assert len(llm.prompts) == 1
    assert Notes(folder, project="clinic", user_id="ada").history() == []


def test_the_command_forgets_an_encrypted_turn_without_its_serde(folder, monkeypatch):
    monkeypatch.setenv("HIVEMEM_ENCRYPTION_KEY", "k" * 43)
    monkeypatch.setenv("HIVEMEM_LOCATION", str(folder))
    with Hive(project="clinic", saver=HiveSaver(serde=cipher()), lookback_days=1) as hive:
        note = remember(hive, "first")
        Chat(hive).say("Hello", "second", "ada")
        with (
            pytest.raises(PermissionError, match="nothing was forgotten"),
            Hive(project="x") as keyless,
        ):
            keyless.forget(note.sources)
        assert hivemem("forget", note.id, "--user", "ada").returncode == 0
        for thread in ("second", "third"):
            assert "lamotrigine" not in Chat(hive).say(QUESTION, thread, "ada")


def test_forgetting_a_note_leaves_the_one_it_replaced_superseded(hive):
    notes = notes_of(hive)
    first = notes.remember("Lives in Braga")
    second = notes.remember("Lives in Porto", supersedes=first.id)
    third = notes.remember("Lives in Faro", supersedes=second.id)
    notes.forget(second.id)
    assert (notes.get(first.id).superseded_by, notes.get(third.id).supersedes) == (
        third.id,
        first.id,
    )

    chat = Chat(hive, [call("forget_note", id=third.id), ""])
    assert "does not come back" in chat.say("Go", "t", "ada")
    assert [note.superseded_by for note in notes.history()] == [first.id]
    assert (notes.search("Braga"), notes.context()) == ([], "")


def test_a_forgotten_turn_does_not_take_its_neighbours_or_its_namesakes(hive):
    """The application numbers each thread's messages from 1."""
    for thread, text in [("a", DRUG), ("b", "I keep bees.")]:
        chat = Chat(hive, [call("remember_note", text=text), "Noted."])
        chat.agent.invoke({"messages": [HumanMessage(text, id="1")]}, on(thread, user_id="ada"))
    with pytest.raises(ValueError, match="different messages with the id '1'"):
        hive.forget(["1"], user_id="ada")
    hive.delete_thread("a")
    assert notes_of(hive).forget(notes_of(hive).search("lamotrigine")[0].id)

    chat = Chat(hive)
    chat.say("My PIN is 7731.", "b", "ada")
    hive.forget([question_id := chat.state["messages"][-2].id])
    chat.agent.update_state(on("b"), {"messages": [RemoveMessage(question_id)]})
    assert hive.saver.search("bees")[0].message.text == notes_of(hive).history()[0].text


def test_a_question_with_no_id_is_not_confused_with_one_of_the_same_text(folder):
    with Hive(folder, project="clinic", max_tokens=30_000) as hive:
        note = remember(hive, "first")
        script = [
            "Booked the flight.",
            call("forget_note", id=note.id),
            "Forgot.",
            "Booked the inn.",
        ]
        agent = Chat(hive, script, create=create_deep_agent).agent
        for _ in range(3):
            agent.invoke({"messages": ["yes"]}, on("t", user_id="ada"))
        found = {result.message.text for result in hive.saver.search("booked forgot")}
    assert found - {"yes"} == {"Booked the flight.", "Booked the inn."}


def test_a_turn_that_was_forked_away_from_can_be_forgotten(folder):
    with Hive(folder, project="clinic", lookback_days=1) as hive:
        chat = Chat(hive)
        chat.say("Hello", "a", "ada")
        before = chat.agent.get_state(on("a")).config["configurable"]["checkpoint_id"]
        said = remember(hive, "a").sources[0]
        chat.say("Hello", "b", "ada")
        chat.say("Never mind", "a", "ada", checkpoint_id=before)
        assert hive.forget([said]) == 1
        assert "lamotrigine" not in chat.say(QUESTION, "b", "ada")


@pytest.mark.parametrize("saved_by", ["a subagent", "the application's tool", "format 2"])
def test_a_note_leads_to_its_turn_however_it_was_saved(folder, saved_by):
    with Hive(folder, project="clinic", max_tokens=30_000) as hive:

        def save() -> str:
            """Save the fact."""
            return hive.notes.remember("Takes lamotrigine").id

        if saved_by == "a subagent":
            task = call("task", description="Save it", subagent_type="general-purpose")
            chat = Chat(
                hive, [task, call("save"), "Saved.", "Done."], [save], create=create_deep_agent
            )
            chat.agent.invoke(
                {"messages": [HumanMessage(DRUG)]}, on("a", user_id="ada"), durability="sync"
            )
        elif saved_by == "format 2":
            address = ("user_notes", "ada", "clinic"), remember(hive, "a").id
            hive.store.put(*address, hive.store.get(*address).value | {"sources": []})
        else:
            Chat(hive, [call("save"), "Done."], [save]).say(DRUG, "a", "ada")
        [note] = notes_of(hive).history()
        notes_of(hive).forget(note.id)
        assert hive.saver.search("lamotrigine") == []


@pytest.mark.parametrize("removal", ["delete", "forget"])
@pytest.mark.parametrize("channel", CHANNELS)
def test_a_search_result_is_redacted_when_what_it_quotes_is_gone(location, channel, removal):
    with Hive(location, project="clinic", lookback_days=1) as hive:
        said = remember(hive, "a").sources[0]
        tools = [hive.saver.tools()[0], hive.notes.tools()[1]]
        builder = StateGraph(state_with(channel)).add_node("tools", ToolNode(tools))
        graph = builder.add_edge(START, "tools").compile(checkpointer=hive.saver)
        for tool in tools:
            messages = [HumanMessage("Look"), call(tool.name, query="takes morning")]
            graph.invoke({"messages": messages}, on("b", user_id="ada"))
        Chat(hive).say("Hello", "replayed", "ada")
        assert str(hive.saver.messages("b")).count("lamotrigine") == 2

        hive.delete_thread("a", notes=True) if removal == "delete" else hive.forget([said])

        assert "lamotrigine" not in every_state(graph, "b")
        assert [m.type for m in hive.saver.messages("b")] == ["human", "ai", "tool"] * 2
        for thread in ("replayed", "new"):
            assert "lamotrigine" not in Chat(hive).say(QUESTION, thread, "ada")


def test_a_deep_agents_summary_of_a_deleted_replay_is_written_again(folder):
    def summarize(prompt):
        return "The PIN is 7731." if "7731" in str(prompt) else "Small talk."

    with Hive(folder, project="clinic", lookback_days=1, max_tokens=30_000) as hive:
        for _ in range(5):
            Chat(hive).say("PIN 7731", "a", "ada")
        limits = {"trigger": ("messages", 13), "keep": ("messages", 4)}
        summarizer = DeepSummarization(
            ScriptedModel(script=summarize), backend=StateBackend(), **limits
        )
        chat = Chat(hive, before=[summarizer], create=create_deep_agent)
        for turn in range(3):
            chat.say(f"Turn {turn}", "b", "ada")
        assert "The PIN is 7731" in chat.prompt
        hive.delete_thread("a")
        for turn in range(3, 9):
            assert "7731" not in chat.say(f"Turn {turn}", "b", "ada")
            assert f"Turn {turn - 1}" in chat.prompt
        assert "Small talk" in chat.prompt
