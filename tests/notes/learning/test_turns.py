import json
from contextlib import suppress

import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import PIIMiddleware, SummarizationMiddleware, before_model
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt

from langchain_hivemem import HiveSaver
from tests.notes.learning.helpers import (
    Gate,
    as_user,
    fail,
    learning_agent,
    learning_model,
    message_texts,
    queued,
    save_notes_call,
    say,
)
from tests.support.models import ScriptedModel, call
from tests.support.notes import texts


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


def test_a_long_message_is_read_whole_in_several_calls(ada):
    llm, words = learning_model(lambda _: save_notes_call()), [f"word{n}" for n in range(12_000)]
    say(learning_agent(ada, llm), " ".join(words))
    ada.close()
    assert len(llm.prompts) == 3
    assert " ".join(text for p in llm.prompts for text in message_texts(p)).split() == [
        *words,
        "ok",
    ]


@pytest.mark.parametrize("filler", ["word ", "字字字。"])
def test_a_huge_turn_costs_a_few_calls_which_read_its_start_and_end(ada, filler):
    llm, huge = learning_model(lambda _: save_notes_call()), filler * 400_000
    say(learning_agent(ada, llm, [f"{huge} Bye."]), f"I am Ada. {huge} I like tea.")
    ada.close()
    read = "".join(text for prompt in llm.prompts for text in message_texts(prompt))
    assert len(llm.prompts) <= 6
    assert "I am Ada." in read
    assert "I like tea." in read
