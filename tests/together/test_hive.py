"""An agent under `Hive`: what its prompts hold, and what passes between users."""

from dataclasses import dataclass
from datetime import timedelta

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from langchain_hivemem import Hive, HiveMemError, HiveSaver, MessageWindow, Notes, TaskMemory
from langchain_hivemem.messages.counting import ModelMeter
from tests.checkpoints.graphs import on
from tests.support.models import ScriptedModel, call

ORDER = "My order number is ZX-48213."
QUESTION = "What is my order number?"


@dataclass
class Context:
    user_id: str


@pytest.fixture(autouse=True)
def keyword_search_only(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")


class Chat:
    def __init__(
        self, hive, script=lambda prompt: "Noted.", tools=(), before=(), create=create_agent
    ):
        self.model = ScriptedModel(script=script)
        self.agent = create(
            self.model,
            tools,
            checkpointer=hive.saver,
            store=hive.store,
            middleware=[*before, *hive.middleware()],
        )

    def say(self, text, thread, user=None, **configurable):
        """Return the text of the last prompt."""
        self.state = self.agent.invoke(
            {"messages": [HumanMessage(text)]},
            on(thread, **configurable),
            context=user and Context(user),
        )
        return self.prompt

    @property
    def prompt(self):
        return "\n".join(message.text for message in self.model.prompts[-1])

    @property
    def report(self):
        return self.state["messages"][-1].response_metadata["hivemem"]


def test_a_fact_comes_back_after_the_lookback_has_passed(location, clock):
    with Hive(location, project="shop", lookback_days=7, clock=clock) as hive:
        chat = Chat(hive)
        chat.say(ORDER, "march", "u1")
        said = chat.state["messages"][0]
        clock.advance(days=40)

        prompt = chat.say(QUESTION, "april", "u1")

        assert f"# Mon 2026-03-02\n[m1.1] user: {ORDER}" in prompt
        assert said.id in chat.report["recalled"]
        assert [message.text for message in chat.state["messages"]] == [QUESTION, "Noted."]
        assert (
            "ZX" not in chat.say("Is Kubernetes ingress slow?", "other", "u1").split(QUESTION)[-1]
        )
        assert chat.report["recalled"] == []
        assert "ZX" not in chat.say(QUESTION, "stranger", "u2")
        assert "ZX" not in chat.say(QUESTION, "nobody")


def test_a_dropped_turn_is_recalled_within_max_tokens_and_a_kept_one_is_not():
    with Hive(":memory:", project="shop", max_tokens=3000) as hive:
        chat = Chat(hive, lambda prompt: "The weather is mild again today. " * 20)
        chat.say(ORDER, "t")
        assert chat.say(QUESTION, "t").count("ZX-48213") == 1
        for turn in range(20):
            chat.say(f"How is the weather on day {turn}?", "t")
        assert "ZX" not in chat.prompt

        assert "ZX-48213" in chat.say(QUESTION, "t")

        assert ModelMeter(None).total(chat.model.prompts[-1]) < chat.report["tokens"] <= 3000
        assert chat.report["dropped"] > 0
        assert chat.report["kept"] + chat.report["dropped"] == len(chat.state["messages"]) - 1


def test_a_repeated_message_is_recalled_once_and_does_not_displace_others():
    with Hive(":memory:", project="shop") as hive:
        chat = Chat(hive, lambda prompt: "I cannot find your order number.")
        chat.say(f"Hello. {ORDER} I bought a lamp, a desk and two chairs.", "first", "u1")
        for thread in range(12):
            prompt = chat.say(QUESTION, thread, "u1")

        assert [prompt.count(text) for text in (ORDER, QUESTION, "cannot find")] == [1, 1, 1]


def test_a_question_that_was_asked_before_recalls_its_answer():
    with Hive(":memory:", project="shop") as hive:
        Chat(hive, ["ZX-48213"]).say(QUESTION, "first", "u1")
        assert "ZX-48213" in Chat(hive).say(QUESTION, "second", "u1")


def test_a_replayed_turn_is_not_also_recalled():
    with Hive(":memory:", project="shop", lookback_days=1) as hive:
        chat = Chat(hive)
        chat.say(ORDER, "first")
        assert chat.say(QUESTION, "second").count("ZX-48213") == 1


@pytest.mark.parametrize(
    ("options", "shares"),
    [({}, False), ({"history_key": "me"}, True), ({"lookback_days": 0}, True)],
)
def test_visitors_with_no_user_share_nothing_unless_threads_are_linked(options, shares, clock):
    def search(prompt):
        asks = prompt[-1].text.startswith("Search")
        return call("search_conversations", query="order number") if asks else "Noted."

    with Hive(":memory:", project="shop", clock=clock, **options) as hive:
        chat = Chat(hive, search)
        chat.say(ORDER, "first")
        clock.advance(days=2)
        assert ("ZX" in chat.say(QUESTION, "second")) == shares
        chat.say("Search for it", "third")
        assert ("ZX" in chat.state["messages"][-2].text) == shares
        assert ("ZX" in chat.say(QUESTION, "fourth", history_key=None)) == shares
        plain = create_agent(chat.model, hive.saver.tools(), checkpointer=hive.saver)
        plain.invoke({"messages": ["Search for it"]}, on("fifth"))
        assert ("ZX" in chat.prompt) == shares


@pytest.mark.parametrize("change", ["fork", "removal", "removal of all"])
def test_a_message_that_a_run_removed_is_not_recalled_before_the_removal_is_saved(change):
    with Hive(":memory:", project="shop") as hive:
        chat = Chat(hive)
        chat.say("Hello", "t")
        before = chat.agent.get_state(on("t")).config
        chat.say(ORDER, "t")
        gone = chat.state["messages"][2].id if change == "removal" else REMOVE_ALL_MESSAGES
        config, removal = (before, []) if change == "fork" else (on("t"), [RemoveMessage(gone)])

        chat.agent.invoke({"messages": [*removal, QUESTION]}, config, durability="exit")

        assert "ZX" not in chat.prompt


@pytest.mark.parametrize("days", [0, 9])
def test_a_message_that_a_run_summarized_or_trimmed_is_recalled_in_the_same_run(days, clock):
    llm = ScriptedModel(script=lambda prompt: "A chat.")
    summarizing = SummarizationMiddleware(llm, trigger=("messages", 5), keep=("messages", 2))
    with Hive(":memory:", project="shop", lookback_days=1, clock=clock) as hive:
        chat = Chat(hive, before=[summarizing])
        chat.say(ORDER, "t")
        chat.say("Hello", "t")
        clock.advance(days=days)

        state = chat.agent.invoke({"messages": [QUESTION]}, on("t"), durability="exit")

        assert ORDER not in [message.text for message in state["messages"]]
        assert "ZX" in chat.prompt


def test_a_temporary_thread_is_not_recalled():
    with Hive(":memory:", project="shop", lookback_days=1) as hive:
        chat = Chat(hive)
        chat.say("Hello", "private", "u1", temporary=True)
        chat.say(ORDER, "private", "u1")
        assert "ZX" not in chat.say(QUESTION, "later", "u1")


def refund() -> str:
    """Refund the order."""
    return "Refunded."


def test_a_thread_that_is_deleted_during_an_interrupt_is_not_recalled_after_it():
    with Hive(":memory:", project="shop") as hive:
        Chat(hive).say(ORDER, "first", "u1")
        approval = HumanInTheLoopMiddleware({"refund": True})
        chat = Chat(hive, [call("refund"), "Done."], [refund], [approval])
        assert "ZX" in chat.say("Refund my order number", "second", "u1")

        hive.saver.delete_thread("first")
        resume = Command(resume={"decisions": [{"type": "approve"}]})
        chat.agent.invoke(resume, on("second"), context=Context("u1"))

        assert "ZX" not in chat.prompt


def test_the_prompt_does_not_change_during_tool_calls_and_an_interrupt():
    with Hive(":memory:", project="shop") as hive:
        hive.notes.remember("An order is refunded within a week")
        Chat(hive).say(ORDER, "first", "u1")
        approval = HumanInTheLoopMiddleware({"refund": True})
        chat = Chat(hive, [call("refund"), "Done."], [refund], [approval])
        chat.say("Refund my order number", "second", "u1")
        resume = Command(resume={"decisions": [{"type": "approve"}]})
        chat.state = chat.agent.invoke(resume, on("second"), context=Context("u1"))

        first, second = ([message.text for message in prompt] for prompt in chat.model.prompts)
        assert second[: len(first)] == first
        assert all(text in first[-1] for text in ("ZX-48213", "within a week"))
        assert len(chat.report["notes"]) == 1


async def test_an_async_stream_recalls_and_shows_only_the_reply():
    with Hive(":memory:", project="shop") as hive:
        chat = Chat(hive)
        await chat.agent.ainvoke({"messages": [ORDER]}, on("first", user_id="u1"))
        stream = chat.agent.astream(
            {"messages": [QUESTION]}, on("second", user_id="u1"), stream_mode="messages"
        )
        [reply] = [message async for message, _ in stream]
        assert (reply.text, "ZX" in chat.prompt) == ("Noted.", True)
        assert reply.response_metadata["hivemem"]["recalled"]


def test_a_deep_agent_recalls():
    with Hive(":memory:", project="shop", max_tokens=20_000) as hive:
        chat = Chat(hive, create=create_deep_agent)
        chat.say(ORDER, "first", "u1")
        assert "ZX" in chat.say(QUESTION, "second", "u1")


def test_a_thread_opens_to_its_user_and_to_calls_outside_a_run():
    with Hive(":memory:", project="shop", require_user=True) as hive:
        chat = Chat(hive)
        chat.say(ORDER, "t", "u1")
        for other in ({"user": "u2"}, {}, {"user": "u1", "user_id": "u2"}):
            with pytest.raises(PermissionError):
                chat.say("Hello", "t", **other)
        assert len(chat.agent.get_state(on("t")).values["messages"]) == 2
        assert [thread.history_key for thread in hive.saver.threads()] == ["shop"]


def test_require_user_applies_even_if_the_given_parts_do_not_set_it(folder):
    parts = {"saver": HiveSaver(folder), "notes": Notes(folder), "task_memory": TaskMemory(folder)}
    with pytest.raises(PermissionError, match="require_user"):
        Chat(Hive(require_user=True, **parts)).say("Hello", "t")


def test_given_parts_set_the_location_and_stay_open(home):
    saver, window = HiveSaver(":memory:", history_key="k"), MessageWindow(capacity=2)
    with Hive(saver=saver, window=window, project="shop") as hive:
        assert (hive.saver, hive.window) == (saver, window)
        chat = Chat(hive)
        chat.say(ORDER, "t", "u1")
        hive.task_memory.put("text", user_id="u1")
        assert list(hive.delete_user("u1").values()) == [1, 0, 1, 0, 0]
    assert (saver.threads(), (home / ".hivemem").exists()) == ([], False)
    with pytest.raises(HiveMemError, match="closed"):
        hive.notes.history()


def test_arguments_that_cannot_work_are_refused(tmp_path):
    saver = HiveSaver(tmp_path / "a")
    with pytest.raises(ValueError, match="saver and location are on different locations"):
        Hive(tmp_path / "b", saver=saver)
    with pytest.raises(ValueError, match="different locations"):
        Hive(saver=HiveSaver(":memory:"), notes=Notes(":memory:"))
    with pytest.raises(ValueError, match="notes must be a Notes"):
        Hive(notes=saver)
    assert not (tmp_path / "b").exists()


def test_retention_reaches_threads_and_artifacts_but_not_notes(clock):
    with Hive(":memory:", project="shop", retention=timedelta(days=1), clock=clock) as hive:
        Chat(hive).say(ORDER, "t")
        hive.task_memory.put("text")
        hive.notes.remember("Stays")
        clock.advance(days=2)
        assert (hive.saver.threads(), hive.saver.search("order")) == ([], [])
        assert (hive.task_memory.artifacts(), len(hive.notes.history())) == ([], 1)
