import threading
from datetime import timedelta

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from langchain_hivemem import HiveSaver, HiveStore, Notes
from langchain_hivemem.notes.learning import learner, queue
from tests.formats.sample import cipher
from tests.notes.learning.helpers import (
    Gate,
    as_user,
    echo,
    fail,
    learning_agent,
    learning_model,
    message_texts,
    queued,
    save_notes_call,
    say,
)
from tests.support.files import files_holding
from tests.support.models import call
from tests.support.notes import texts, wait_for_background_jobs
from tests.support.processes import run_python, start_python

MINUTE = 60_000_000


def advance_queue_clock(monkeypatch, microseconds):
    now = queue.now
    monkeypatch.setattr(queue, "now", lambda: now() + microseconds)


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


@pytest.mark.parametrize("has_options", ["queuer", "learner"])
def test_a_note_gets_the_options_of_the_notes_that_queued_its_turn(store, clock, has_options):
    options = {has_options: {"author": "Bo", "session": "monday", "retention": timedelta(days=1)}}
    with Notes(store, project="shop", **options.get("queuer", {})) as queuer:
        say(learning_agent(queuer, learning_model(fail)), "tea")
    with Notes(store, project="shop", **options.get("learner", {})) as other:
        other.middleware(llm=learning_model())

    [note] = as_user(other).history()
    clock.advance(days=2)
    expected = ("Bo", "monday", []) if has_options == "queuer" else ("agent", "t", [note])
    assert (note.author, note.session, as_user(other).history()) == expected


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
        from tests.notes.learning.helpers import learning_agent, echo, learning_model, say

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
        from tests.notes.learning.helpers import Gate, learning_agent, learning_model, say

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
