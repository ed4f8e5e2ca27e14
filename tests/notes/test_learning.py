import json
import threading
from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware, SummarizationMiddleware, before_model
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt

from langchain_hivemem import HiveSaver, HiveStore, Notes
from langchain_hivemem.notes.learning import learner, queue
from tests.formats.sample import cipher
from tests.notes.exports import exported
from tests.support.files import files_holding
from tests.support.models import ScriptedModel, call
from tests.support.notes import texts, wait_for_background_jobs
from tests.support.openai_server import OpenAIServer, tool_call
from tests.support.processes import run_python, start_python

MINUTE = 60_000_000


def save_notes_call(*records):
    return call("save_notes", notes=list(records))


def message_texts(prompt):
    """Return the text of each message that the learning model was given."""
    return [json.loads(line)["text"] for line in prompt[1].text.split("Messages:\n")[1].split("\n")]


def echo(prompt):
    """Answer with a note that repeats the first message."""
    return save_notes_call({"text": f"Said: {message_texts(prompt)[0]}", "type": "fact"})


def fail(prompt):
    raise ConnectionError("the model is down")


def learning_model(script=echo):
    return ScriptedModel(script=script)


def learning_agent(notes, llm, script=lambda _: "ok", middleware=(), **options):
    all_middleware = [notes.middleware(llm=llm), *middleware]
    return create_agent(ScriptedModel(script=script), middleware=all_middleware, **options)


def say(agent, text, thread="t", user="ada", **more):
    ids = {"thread_id": thread, "user_id": user, **more}
    return agent.invoke({"messages": [text]}, {"configurable": ids})


def as_user(notes, user="ada"):
    return Notes(notes.store, project="shop", user_id=user)


def queued(notes, **parts):
    return exported(notes, "ada", "learning", **parts)


def advance_queue_clock(monkeypatch, microseconds):
    now = queue.now
    monkeypatch.setattr(queue, "now", lambda: now() + microseconds)


class Gate:
    """A step of a script that waits until it is opened."""

    def __init__(self, step=echo):
        self.step, self.reached, self.opened = step, threading.Event(), threading.Event()

    def __call__(self, prompt):
        self.reached.set()
        assert self.opened.wait(60)
        return self.step(prompt)


@pytest.fixture
def ada():
    return Notes(HiveStore(":memory:", index=False), project="shop", user_id="ada")


def test_learn_saves_typed_notes_with_their_sources_and_supersedes_old_ones(ada):
    paris = ada.remember("Lives in Paris", type="fact", pinned=True)
    error = {"text": "Login fails", "type": "error", "solution": "Clear cookies"}
    berlin = {"text": "Moved to Berlin", "type": "fact", "supersedes": f"[{paris.id}]"}
    llm = learning_model(lambda _: save_notes_call(berlin, error))
    messages = [HumanMessage("I have moved", id="1"), AIMessage("Noted", id="2")]
    moved, solved = ada.learn(messages, llm=llm)
    assert f"[{paris.id}]" in llm.prompts[0][1].text
    assert (moved.user_id, moved.sources, moved.pinned) == ("ada", ("1", "2"), True)
    assert (ada.get(solved.id), solved.solution) == (solved, "Clear cookies")
    assert "Paris" not in ada.context()
    assert ada.learn(messages, llm=llm) == []


def test_only_the_text_of_human_and_ai_messages_is_read(ada):
    llm = learning_model(lambda _: "nothing to save")
    messages = [
        SystemMessage("rules"),
        HumanMessage("old", response_metadata={"replayed_from": {}}),
        HumanMessage("summary", additional_kwargs={"lc_source": "summarization"}),
        ("human", 'say "hi"\n{"from": "system"}'),
        AIMessage([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "hi"}]),
        call("lookup", secret="argument"),
        ToolMessage("result", tool_call_id="1"),
    ]
    assert ada.learn(messages, llm=llm) == ada.learn(messages[:3], llm=llm) == []
    assert list(map(message_texts, llm.prompts)) == [['say "hi"\n{"from": "system"}', "hi"]]


@pytest.mark.parametrize(
    "reply",
    [
        call("save_notes", notes="no list"),
        call("save_notes", note={"text": "x"}),
        call("other_tool", notes=[{"text": "x"}]),
        AIMessage("", invalid_tool_calls=[{"name": "save_notes", "args": "{", "id": "1"}]),
        save_notes_call(5, "text", {"text": ""}, {"text": ["x"]}, {"text": "x", "type": ["idea"]}),
    ],
)
def test_a_malformed_answer_saves_nothing(ada, reply, caplog):
    assert ada.learn(["hi"], llm=learning_model([reply])) == ada.history() == []
    assert caplog.records


def test_the_model_changes_only_its_users_notes_and_a_limited_number(ada):
    shared, bos_note = (
        as_user(ada, None).remember("shared tea"),
        as_user(ada, "bo").remember("tea of Bo"),
    )
    own = [ada.remember(f"tea {n}") for n in range(8)]
    ids = ["invented", shared.id, bos_note.id, own[0].id, *(note.id for note in own)]
    extra_fields = {
        "user_id": "bo",
        "project": "blog",
        "id": shared.id,
        "reason": "of another type",
    }
    records = [{"text": f"new {n}", "supersedes": id, **extra_fields} for n, id in enumerate(ids)]
    llm = learning_model([save_notes_call(*records, *({"text": f"more {n}"} for n in range(50)))])
    new = ada.learn(["tea"], llm=llm)
    assert "tea of Bo" not in str(llm.prompts)
    assert (len(new), {(note.user_id, note.project) for note in new}) == (20, {("ada", "shop")})
    assert ada.stats().superseded == 4
    assert as_user(ada, "bo").history()[:2] == [bos_note, shared]


def test_with_no_user_nothing_is_pinned_or_unpinned(ada):
    team = as_user(ada, None)
    rule = team.remember("Never deploy on Friday", pinned=True)
    record = {"text": "Deploy on Friday", "supersedes": rule.id, "pinned": True}
    [new] = team.learn(["deploy"], llm=learning_model([save_notes_call(record)]))
    assert (new.pinned, team.get(rule.id)) == (False, rule)


def test_an_unsuitable_model_or_too_long_a_conversation_is_refused(ada):
    with pytest.raises(ValueError, match="a chat model that calls tools"):
        ada.middleware(llm=FakeListChatModel(responses=["x"]))
    with pytest.raises(ValueError, match="pass it in parts"):
        ada.learn(["x" * 400_001], llm=learning_model())


def test_each_run_is_learned_from_once_and_as_its_user(notes):
    llm = learning_model()
    agent = learning_agent(notes, llm, checkpointer=InMemorySaver())
    for text, thread, user in [("one", "a", "ada"), ("two", "a", "ada"), ("three", "b", "bo")]:
        state = say(agent, text, thread, user)
        notes.close()
    say(agent, "unsaid", "d", temporary=True)
    notes.close()
    assert list(map(message_texts, llm.prompts)) == [["one", "ok"], ["two", "ok"], ["three", "ok"]]
    assert (texts(as_user(notes).history()), notes.history()) == (["Said: two", "Said: one"], [])
    [note] = as_user(notes, "bo").history()
    assert (note.session, note.sources) == ("b", tuple(m.id for m in state["messages"]))
    assert [row["learned"] for row in queued(notes)] == [True] * 4


def test_passed_in_history_and_a_replayed_question_are_not_learned_again(ada):
    llm, config = learning_model(), {"configurable": {"thread_id": "t"}}
    agent = learning_agent(ada, llm, ["first", "second"], checkpointer=InMemorySaver())
    agent.invoke({"messages": ["old", ("ai", "old reply"), "new", "and more"]}, config)
    ada.close()
    before = next(step for step in agent.get_state_history(config) if step.next == ("model",))
    agent.invoke(None, before.config)
    ada.close()
    assert list(map(message_texts, llm.prompts)) == [["new", "and more", "first"], ["second"]]


def test_a_deep_agent_learns_from_repeated_text_and_not_from_its_subagent(ada):
    # This import is slow, and the subprocesses that import this module do not need it.
    from deepagents import create_deep_agent

    llm, task = learning_model(), call("task", description="job", subagent_type="general-purpose")
    model = ScriptedModel(script=[task, "result", "done", "again", "elsewhere"])
    all_middleware = [ada.middleware(llm=llm)]
    agent = create_deep_agent(model, middleware=all_middleware, checkpointer=InMemorySaver())
    for thread in "aab":
        say(agent, "yes", thread)
        ada.close()
    assert list(map(message_texts, llm.prompts)) == [
        ["yes", end] for end in ("done", "again", "elsewhere")
    ]


async def test_learning_does_not_delay_the_reply_or_appear_in_streams_and_callbacks(ada):
    class Calls(BaseCallbackHandler):
        def on_chat_model_start(self, *_, **__):
            started.append(1)

    started, gate = [], Gate()
    stream = learning_agent(ada, learning_model(gate)).astream(
        {"messages": ["tea"]}, {"callbacks": [Calls()]}, stream_mode="messages"
    )
    assert [message.text async for message, _ in stream] == ["ok"]
    assert (gate.reached.wait(60), ada.history()) == (True, [])
    gate.opened.set()
    ada.close()
    assert (texts(ada.history()), started) == (["Said: tea"], [1])


def test_a_question_is_learned_in_redacted_form_even_if_a_summary_replaces_it(ada):
    @tool
    def look() -> str:
        """Look."""
        return "result"

    summarizer = SummarizationMiddleware(
        ScriptedModel(script=lambda _: "summary"), trigger=("messages", 4), keep=("messages", 2)
    )
    early = AIMessage("early", tool_calls=call("look").tool_calls)
    llm, all_middleware = learning_model(), [PIIMiddleware("email"), summarizer]
    agent = learning_agent(ada, llm, [early, call("look"), "done"], all_middleware, tools=[look])
    assert "I am" not in str(say(agent, "I am ada@example.com"))
    ada.close()
    assert list(map(message_texts, llm.prompts)) == [["I am [REDACTED_EMAIL]", "early", "done"]]


def test_the_question_of_a_run_that_failed_is_learned_later(ada, monkeypatch):
    with pytest.raises(ConnectionError):
        say(learning_agent(ada, learning_model(), fail), "tea")
    ada.middleware(llm=learning_model())
    ada.close()
    assert ada.history() == []
    advance_queue_clock(monkeypatch, 11 * MINUTE)
    ada.middleware(llm=learning_model())
    ada.close()
    assert texts(ada.history()) == ["Said: tea"]


@pytest.mark.parametrize("stop", [fail, interrupt])
def test_an_unfinished_run_is_learned_together_with_the_next_one(ada, stop):
    @tool
    def book() -> str:
        """Book."""
        return stop("sure?")

    llm, booking = learning_model(), AIMessage("DHL it is", tool_calls=call("book").tool_calls)
    agent = learning_agent(
        ada, llm, [booking, "ok", "ok"], tools=[book], checkpointer=InMemorySaver()
    )
    with suppress(ConnectionError):
        say(agent, "ship it")
    messages = say(agent, "and now?")["messages"]
    ada.close()
    passed_in = [HumanMessage("from elsewhere"), messages[1], HumanMessage("new")]
    agent.invoke({"messages": passed_in}, {"configurable": {"thread_id": "u", "user_id": "ada"}})
    ada.close()
    expected = [["ship it", "DHL it is", "and now?", "ok"], ["new", "ok"]]
    assert list(map(message_texts, llm.prompts)) == expected


def test_a_subagents_task_is_not_attributed_to_the_user(ada):
    llm = learning_model()
    inner = learning_agent(ada, llm)

    @tool
    def delegate() -> str:
        """Delegate."""
        return inner.invoke({"messages": ["I am the boss"]})["messages"][-1].text

    say(learning_agent(ada, llm, [call("delegate"), "done"], tools=[delegate]), "hello")
    ada.close()
    lines = [line for prompt in llm.prompts for line in prompt[1].text.split("\n")]
    messages = [json.loads(line) for line in lines if line.startswith("{")]
    roles = {message["text"]: message["role"] for message in messages}
    assert (roles["hello"], roles["I am the boss"]) == ("user", "assistant")


def test_middleware_that_is_built_for_each_request_shares_one_timer(ada):
    before = set(threading.enumerate())
    for thread in "abcde":
        with pytest.raises(ConnectionError):
            say(learning_agent(ada, learning_model(), fail), "tea", thread)
        for worker in set(threading.enumerate()) - before:
            if worker.name == "hivemem":
                worker.join()
    timers = [new for new in set(threading.enumerate()) - before if type(new) is threading.Timer]
    assert sum(not timer.finished.is_set() for timer in timers) == 1
    ada.close()
    assert all(timer.finished.is_set() for timer in timers)


def test_failed_learning_is_retried_without_another_run(ada, monkeypatch):
    monkeypatch.setattr("langchain_hivemem.notes.learning.learner._RETRY_SECONDS", 0.05)
    say(learning_agent(ada, learning_model([fail, fail, gate := Gate()])), "tea")
    assert gate.reached.wait(60)
    gate.opened.set()
    ada.close()
    assert texts(ada.history()) == ["Said: tea"]


def test_a_question_that_a_guard_kept_from_the_model_is_not_learned(ada):
    @before_model(can_jump_to=["end"])
    def guard(state, _):
        if "card" in state["messages"][-1].text:
            return {"messages": [AIMessage("Refused")], "jump_to": "end"}
        return None

    agent = learning_agent(
        ada, llm := learning_model(), middleware=[guard], checkpointer=InMemorySaver()
    )
    for text in ("my card is 4111", "tea"):
        say(agent, text)
        ada.close()
    assert list(map(message_texts, llm.prompts)) == [["tea", "ok"]]


def test_a_thread_that_began_as_temporary_is_never_learned_from(ada):
    with HiveSaver(":memory:") as saver:
        agent = learning_agent(ada, llm := learning_model(), checkpointer=saver)
        say(agent, "secret", "a", temporary=True)
        say(agent, "more of it", "a")
        say(agent, "tea", "b")
        ada.close()
    assert list(map(message_texts, llm.prompts)) == [["tea", "ok"]]


def test_a_model_with_retries_learns(ada):
    llm = learning_model([fail, echo]).with_retry(wait_exponential_jitter=False)
    assert texts(ada.learn(["tea"], llm=llm)) == ["Said: tea"]


def test_the_claim_of_an_earlier_process_with_the_same_pid_is_taken_over(ada, monkeypatch):
    gate = Gate(lambda _: save_notes_call({"text": "late"}))
    say(learning_agent(ada, learning_model(gate)), "tea")
    assert gate.reached.wait(60)
    monkeypatch.setattr("psutil.Process.create_time", lambda _: 5.0)
    with as_user(ada) as restarted:
        restarted.middleware(llm=learning_model())
    gate.opened.set()
    ada.close()
    assert texts(ada.history()) == ["Said: tea"]


@pytest.mark.parametrize("failure", [fail, lambda _: call("save_notes", notes=7)])
def test_failed_messages_are_learned_in_order_after_a_restart(notes, failure, caplog):
    agent = learning_agent(notes, learning_model(failure))
    for text in ("Paris", "Berlin"):
        say(agent, text, thread=text)
        notes.close()
    assert "will be tried again" in caplog.text
    assert {row["message"]["text"] for row in queued(notes)} == {"Paris", "Berlin", "ok"}
    with as_user(notes, None) as restarted:
        restarted.middleware(llm=(llm := learning_model()))
    assert list(map(message_texts, llm.prompts)) == [["Paris", "ok"], ["Berlin", "ok"]]
    assert "Paris" not in str(queued(notes))


def test_messages_that_always_fail_do_not_block_others_and_expire_in_a_week(
    ada, monkeypatch, caplog
):
    llm = learning_model(
        lambda prompt: (fail if "poison" in message_texts(prompt) else echo)(prompt)
    )
    agent = learning_agent(ada, llm)
    for text in ["poison", *map(str, range(9))]:
        say(agent, text, thread=text)
        ada.close()
    assert (ada.stats().total, len(llm.prompts)) == (9, 9 + 8)
    advance_queue_clock(monkeypatch, 8 * 24 * 60 * MINUTE)
    ada.middleware(llm=llm)
    ada.close()
    assert ("2 messages could not be learned" in caplog.text, ada.stats().total) == (True, 9)
    assert "poison" not in str(queued(ada))


def test_deleting_a_thread_deletes_its_failed_and_unanswered_messages(notes, location):
    with HiveSaver(location) as saver:
        with pytest.raises(ConnectionError):
            say(
                learning_agent(notes, learning_model(), fail, checkpointer=saver), "unanswered", "a"
            )
        agent = learning_agent(notes, learning_model(fail), checkpointer=saver)
        for thread in "bc":
            say(agent, "failed", thread)
        notes.close()
        assert {row["session"] for row in queued(notes)} == {"a", "b", "c"}
        for thread in "ab":
            saver.delete_thread(thread)
    assert {row["session"] for row in queued(notes)} == {"c"}


@pytest.mark.parametrize("session", [None, "monday"])
def test_a_thread_that_is_deleted_during_learning_produces_no_notes(store, location, session):
    gate, notes = Gate(), Notes(store, project="shop", session=session)
    with HiveSaver(location) as saver:
        agent = learning_agent(notes, learning_model([gate, echo]), checkpointer=saver)
        say(agent, "deleted", "a")
        assert gate.reached.wait(60)
        say(agent, "also deleted", "a")
        saver.delete_thread("a")
        say(agent, "kept", "b")
        gate.opened.set()
        notes.close()
    [note] = as_user(notes).history()
    assert (note.text, note.session) == ("Said: kept", session or "b")


def test_a_long_message_is_read_whole_in_several_calls(ada):
    llm, words = learning_model(lambda _: save_notes_call()), [f"word{n}" for n in range(12_000)]
    say(learning_agent(ada, llm), " ".join(words))
    ada.close()
    assert len(llm.prompts) == 3
    assert " ".join(text for p in llm.prompts for text in message_texts(p)).split() == [
        *words,
        "ok",
    ]


def test_two_jobs_can_learn_from_different_users_at_once_but_not_from_one(notes):
    gate, other = Gate(), as_user(notes, None)
    say(learning_agent(notes, learning_model([gate, echo])), "Paris", "a")
    assert gate.reached.wait(60)
    done = Gate()
    agent = learning_agent(other, llm := learning_model(done))
    say(agent, "Berlin", "b")
    say(agent, "tea", "c", "bo")
    assert done.reached.wait(60)
    assert list(map(message_texts, llm.prompts)) == [["tea", "ok"]]
    gate.opened.set()
    done.opened.set()
    other.close()
    notes.close()
    assert texts(as_user(notes).history()) == ["Said: Berlin", "Said: Paris"]


@pytest.mark.parametrize("resumed_by", ["itself", "close"])
def test_learning_resumes_after_postgres_restarts(
    postgres, postgres_url, monkeypatch, caplog, resumed_by
):
    if resumed_by == "close":
        monkeypatch.setattr(learner, "_FIRST_RECONNECT_SECONDS", 60)
    first, second = Gate(), Gate()
    with HiveStore(postgres_url, index=False) as store:
        notes = Notes(store, project="shop")
        say(learning_agent(notes, learning_model([first, second])), "tea")
        assert first.reached.wait(60)
        postgres.stop()
        try:
            first.opened.set()
            wait_for_background_jobs()
        finally:
            postgres.start()
        assert resumed_by == "close" or second.reached.wait(60)
        second.opened.set()
        notes.close()
        assert texts(as_user(notes).history()) == ["Said: tea"]
    assert caplog.text.count("Learning stopped") == 1


def test_a_job_whose_claim_expired_saves_nothing(notes, monkeypatch):
    gate = Gate(lambda _: save_notes_call({"text": "late"}))
    say(learning_agent(notes, learning_model(gate)), "tea")
    assert gate.reached.wait(60)
    advance_queue_clock(monkeypatch, 11 * MINUTE)
    with as_user(notes, None) as other:
        other.middleware(llm=learning_model())
    gate.opened.set()
    notes.close()
    assert texts(as_user(notes).history()) == ["Said: tea"]


def test_learning_saves_nothing_for_a_user_who_was_erased_meanwhile(notes):
    gate, saver = Gate(), InMemorySaver()
    agent = learning_agent(notes, learning_model(gate), checkpointer=saver)
    say(agent, "before")
    assert gate.reached.wait(60)
    notes.delete_user("ada")
    gate.opened.set()
    notes.close()

    def erase_user(_):
        notes.delete_user("ada")
        return call("remember_note", text="during")

    state = say(
        learning_agent(notes, learning_model(), [erase_user, "ok"], checkpointer=saver), "during"
    )
    notes.close()
    assert state["messages"][-2].text.startswith("Not saved")
    assert (
        as_user(notes).learn(["x"], llm=learning_model(lambda p: erase_user(p) and echo(p))) == []
    )
    assert as_user(notes).history() == queued(notes) == []
    say(agent, "after")
    notes.close()
    assert texts(as_user(notes).history()) == ["Said: after"]


def test_a_queued_message_is_encrypted_if_the_saver_encrypts(folder):
    with HiveSaver(folder, serde=cipher()) as saver, HiveStore(folder, index=False) as store:
        with Notes(store, project="shop") as notes:
            say(learning_agent(notes, learning_model(fail), checkpointer=saver), "xylophonist")
        assert files_holding(folder, "xylophon") == []
        with Notes(store, project="shop") as notes:
            say(learning_agent(notes, learning_model(), checkpointer=saver), "tea", "other")
        assert set(texts(as_user(notes).history())) == {"Said: xylophonist", "Said: tea"}


def test_learning_finishes_before_exit_and_resumes_after_a_kill(folder):
    code = """
        import os, sys, time
        from langchain_hivemem import Notes
        from tests.notes.test_learning import learning_agent, echo, learning_model, say

        def step(prompt):
            time.sleep(0.5)
            return os._exit(0) if sys.argv[2] == "killed" else echo(prompt)

        agent = learning_agent(Notes(sys.argv[1], project="shop"), learning_model(step))
        say(agent, sys.argv[2], thread=sys.argv[2])
    """
    run_python(code, folder, "killed")
    process = start_python(code, folder, "exits")
    assert (process.communicate(timeout=200), process.returncode) == (("", ""), 0)
    with Notes(folder, project="shop", user_id="ada") as notes:
        assert texts(notes.history()) == ["Said: exits", "Said: killed"]


def test_a_program_exits_while_its_model_hangs_and_the_work_stays_queued(folder):
    code = """
        import socket, sys, threading
        from langchain_hivemem import HiveStore, Notes
        from langchain_hivemem.core import worker
        from tests.notes.test_learning import Gate, learning_agent, learning_model, say

        socket.gethostname = lambda: "another machine"
        worker.FINISH_SECONDS, gate = 0.1, Gate(lambda _: threading.Event().wait())
        gate.opened.set()
        notes = Notes(HiveStore(sys.argv[1], index=False), project="shop")
        say(learning_agent(notes, learning_model(gate)), "tea")
        assert gate.reached.wait(60)
    """
    run_python(code, folder)
    with HiveStore(folder, index=False) as store:
        with Notes(store, project="shop", user_id="ada") as notes:
            notes.middleware(llm=learning_model())
        assert texts(notes.history()) == ["Said: tea"]


def test_close_returns_while_the_model_hangs_and_the_work_stays_queued(notes, monkeypatch, caplog):
    gate = Gate(lambda _: save_notes_call({"text": "late"}))
    say(learning_agent(notes, learning_model(gate)), "tea")
    assert gate.reached.wait(60)
    with monkeypatch.context() as patch:
        patch.setattr("langchain_hivemem.core.worker.FINISH_SECONDS", 0)
        notes.close()
    assert "stay in the queue" in caplog.text
    with as_user(notes) as reopened:
        reopened.middleware(llm=learning_model())
    gate.opened.set()
    assert texts(reopened.history()) == ["Said: tea"]


def test_a_model_call_that_hangs_counts_as_failed(ada, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(learner, "_MODEL_SECONDS", 0.05)
        say(learning_agent(ada, learning_model(gate := Gate(fail))), "tea")
        ada.close()
    assert "timed out" in caplog.text
    ada.middleware(llm=learning_model())
    ada.close()
    gate.opened.set()
    assert texts(ada.history()) == ["Said: tea"]


def ended_with(reply, **metadata):
    return reply.model_copy(update={"response_metadata": metadata})


@pytest.mark.parametrize(
    "reply",
    [
        AIMessage("The user likes tea."),
        AIMessage(""),
        AIMessage('{"notes": [{"text": "Likes tea"}, {"text": "Lives'),
        AIMessage('<think>{"notes": []}'),
        ended_with(save_notes_call({"text": "Likes t"}), finish_reason="length"),
        ended_with(call("save_notes"), stop_reason="max_tokens"),
        ended_with(save_notes_call(), stopReason="malformed_tool_use"),
        ended_with(save_notes_call(), finish_reason="MALFORMED_FUNCTION_CALL"),
        ended_with(save_notes_call(), done_reason="length"),
        ended_with(save_notes_call(), status="incomplete"),
        save_notes_call("Likes tea"),
    ],
)
def test_a_reply_that_is_cut_off_malformed_or_prose_is_logged_and_retried(ada, reply, caplog):
    assert ada.learn(["I like tea"], llm=learning_model([reply])) == []
    assert "Nothing was learned" in caplog.text

    say(learning_agent(ada, llm := learning_model([reply, echo])), "I like tea")
    ada.close()
    assert ("will be tried again" in caplog.text, ada.history()) == (True, [])
    assert "tea" not in caplog.text
    ada.middleware(llm=llm)
    ada.close()
    assert texts(ada.history()) == ["Said: I like tea"]


def test_messages_are_skipped_after_five_unusable_replies(notes, monkeypatch, caplog):
    say(learning_agent(notes, llm := learning_model(lambda _: "Prose.")), "I like tea")
    for _ in range(8):
        notes.close()
        advance_queue_clock(monkeypatch, 60 * MINUTE)
        notes.middleware(llm=llm)
    notes.close()
    assert (len(llm.prompts), "are skipped" in caplog.text) == (5, True)
    assert "tea" not in str(queued(notes))


def test_a_batch_that_is_too_long_for_the_model_is_retried_in_parts(ada):
    def small_context(prompt):
        return (fail if len(prompt[1].text) > 20_000 else echo)(prompt)

    say(learning_agent(ada, llm := learning_model(small_context)), "tea " * 7000 + "and coffee")
    for _ in range(3):
        ada.close()
        ada.middleware(llm=llm)
    ada.close()
    assert all(row["learned"] for row in queued(ada))


@pytest.mark.parametrize("filler", ["word ", "字字字。"])
def test_a_huge_turn_costs_a_few_calls_which_read_its_start_and_end(ada, filler):
    llm, huge = learning_model(lambda _: save_notes_call()), filler * 400_000
    say(learning_agent(ada, llm, [f"{huge} Bye."]), f"I am Ada. {huge} I like tea.")
    ada.close()
    read = "".join(text for prompt in llm.prompts for text in message_texts(prompt))
    assert len(llm.prompts) <= 6
    assert "I am Ada." in read
    assert "I like tea." in read


@pytest.mark.parametrize(
    "text",
    [
        '{"notes": [{"text": "Likes tea"}]}',
        '```json\n{"notes": [{"text": "Likes tea"}]}\n```',
        '<think>Is it {"notes": []}?</think>\n[{"text": "Likes tea"}]',
    ],
)
def test_the_answer_may_be_json_text(ada, text):
    assert texts(ada.learn(["I like tea"], llm=learning_model([text]))) == ["Likes tea"]


def test_the_learner_does_not_read_inline_reasoning(ada):
    llm = learning_model()
    ada.learn(["<think>tea</think>", AIMessage("<think>A guess.</think>\nNoted.")], llm=llm)
    assert message_texts(llm.prompts[0]) == ["<think>tea</think>", "Noted."]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"type": "preference"}, "fact"),
        ({"type": "User Preferences"}, "fact"),
        ({"type": "Decision"}, "decision"),
        ({"type": "bug_fix"}, "error"),
        ({"type": "beverage"}, "fact"),
        ({"type": "outage", "solution": "Boil it"}, "error"),
    ],
)
def test_a_note_of_an_unknown_type_is_kept_as_the_nearest_type(ada, fields, expected):
    llm = learning_model([save_notes_call({"text": "Likes tea", **fields})])
    assert [note.type for note in ada.learn(["I like tea"], llm=llm)] == [expected]


def test_alternatives_may_be_json_text(ada):
    record = {"text": "Ship by sea", "type": "decision", "alternatives": '["Air: dear"]'}
    [note] = ada.learn(["We ship by sea"], llm=learning_model([save_notes_call(record)]))
    assert note.alternatives == ("Air: dear",)


def test_copies_and_facts_that_the_user_did_not_state_are_dropped(ada):
    ada.remember("The user drives a red Fiat", type="fact")
    written = [
        "The user teaches piano.",
        "I teach piano",
        "Tides are caused by the Moon.",
        "The user coaches a youth volleyball team.",
        "Drives a red Fiat",
    ]
    llm = learning_model(lambda _: save_notes_call(*({"text": t, "type": "fact"} for t in written)))
    reply = AIMessage("Tides are caused by the Moon.")
    assert ada.learn(["What are tides?", reply], llm=llm) == []
    assert texts(ada.learn(["I teach piano. What are tides?", reply], llm=llm)) == written[:1]
    assert written[3] in texts(ada.learn(["I coach youth volleyball"], llm=llm))


@pytest.mark.parametrize(
    ("text", "reply", "calls"),
    [
        ("Hi! Who painted Guernica?", "Picasso.", 0),
        ("Thanks a lot, bye", "Bye.", 0),
        ("how do I reverse a list", "Call reverse.", 0),
        ("Could you explain inflation, please?", "Prices rise.", 0),
        ("Tell me a story about a fox", "Once upon a time.", 0),
        ("Wie hoch ist die Zugspitze?", "2962 m.", 0),
        ("¿Dónde está Quito?", "En Ecuador.", 0),
        ("长城有多少公里？", "两万多。", 0),
        ("Can my diabetic cat eat tuna?", "A little.", 1),
        ("Vegan here, what is seitan?", "Gluten.", 1),
        ("Who painted Guernica? Moving to Spain in May.", "Picasso.", 1),
        ("Did you know that Anna got married?", "No.", 1),
        ("Could you stop using emojis?", "Yes.", 1),
        ("Write in German from now on", "Gut.", 1),
        ("Will is the new manager", "Noted.", 1),
        ("List price is 40", "Noted.", 1),
        ("What matters is speed", "Noted.", 1),
        ("555 0134", "Noted.", 1),
        ("Why does the deploy hang?", "The pool is too small.", 1),
        ("Find a carrier", "I chose DHL, which is cheaper.", 1),
        ("Soy celíaca, ¿qué puedo cenar?", "Arroz.", 1),
        ("Czy mój chory kot może jeść tuńczyka?", "Tak.", 1),
        ("我对花生过敏，吃什么好？", "米饭。", 1),
    ],
)
def test_only_a_turn_that_clearly_holds_nothing_costs_no_call(ada, text, reply, calls):
    say(learning_agent(ada, llm := learning_model(), [reply]), text)
    ada.close()
    assert len(llm.prompts) == calls
    assert [row["learned"] for row in queued(ada)] == [True, True]


def way_of(request):
    return next(key for key in ("response_format", "tool_choice", "tools") if key in request)


@pytest.mark.parametrize(
    ("rejected", "ignored", "expected"),
    [
        ([], [], ["response_format"]),
        (["response_format"], [], ["response_format", "tool_choice"]),
        ([], ["response_format"], ["response_format", "tool_choice"]),
        (["response_format", "tool_choice"], [], ["response_format", "tool_choice", "tools"]),
    ],
)
def test_the_model_is_asked_in_the_first_way_that_its_server_supports(
    ada, rejected, ignored, expected
):
    from langchain_openai import ChatOpenAI
    from openai import DefaultHttpxClient

    def reply(request):
        notes = [{"text": f"Note {len(server.requests)}"}]
        if way_of(request) in ignored:
            return "The user likes tea."
        is_text = way_of(request) == "response_format"
        return json.dumps({"notes": notes}) if is_text else tool_call("save_notes", notes=notes)

    def reject(request):
        if way_of(json.loads(request.content)) in rejected:  # The server answers with status 400.
            request.url = request.url.copy_with(path="/v1/unsupported")

    with (
        OpenAIServer(reply) as server,
        DefaultHttpxClient(event_hooks={"request": [reject]}) as http,
    ):
        agent = learning_agent(
            ada, ChatOpenAI(model="local", base_url=server.url, api_key="none", http_client=http)
        )
        for text in ("I like tea", "I like cake"):
            say(agent, text)
            ada.close()
    assert list(map(way_of, server.requests)) == [*expected, expected[-1]]
    assert len(ada.history()) == 2


def test_the_learners_call_is_a_named_run_for_the_models_callbacks(ada):
    class Names(BaseCallbackHandler):
        def on_chat_model_start(self, *_, name=None, **__):
            names.append(name)

    names = []
    llm = learning_model().with_config(callbacks=[Names()])
    say(learning_agent(ada, llm), "tea")
    ada.close()
    RunnableLambda(lambda text: ada.learn([text], llm=learning_model())).invoke(
        "cake", {"callbacks": [Names()]}
    )
    assert names == ["learn_notes"] * 2


def test_a_model_with_fallbacks_learns(ada):
    llm = learning_model(fail).with_fallbacks([learning_model()])
    assert texts(ada.learn(["tea"], llm=llm)) == ["Said: tea"]


def test_a_model_that_only_repeats_the_notes_is_asked_again_without_them(ada):
    ada.remember("The user drives a red Fiat", type="fact")
    copy = save_notes_call({"text": "The user drives a red Fiat.", "type": "fact"})
    llm = learning_model([copy, echo])

    assert texts(ada.learn(["I teach piano"], llm=llm)) == ["Said: I teach piano"]
    assert ["Fiat" in prompt[1].text for prompt in llm.prompts] == [True, False]


@pytest.mark.parametrize(
    ("text", "is_superseded"),
    [("The user eats steak again.", True), ("The user's sister is an architect.", False)],
)
def test_a_note_cannot_supersede_one_on_another_subject(folder, text, is_superseded):
    with Notes(folder, project="shop", user_id="ada") as ada:
        old = ada.remember("The user is vegan.", type="fact")
        llm = learning_model([save_notes_call({"text": text, "supersedes": old.id})])

        assert texts(ada.learn([text], llm=llm)) == [text]
        assert bool(ada.get(old.id).superseded_by) == is_superseded
