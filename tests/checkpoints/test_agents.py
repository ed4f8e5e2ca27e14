"""Lookback in the agents that LangChain and deepagents build."""

from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware import summarization
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from langchain_hivemem import HiveSaver
from tests.checkpoints.graphs import on, say, shown, texts
from tests.support.models import ScriptedModel, call
from tests.support.openai_server import OpenAIServer


def echo_model():
    return ScriptedModel(script=lambda prompt: f"re {prompt[-1].text}")


def weekly_saver(location, clock):
    return HiveSaver(location, lookback_days=7, history_key="news", clock=clock)


def test_a_summary_is_not_replayed(location, clock):
    summarizer = SummarizationMiddleware(
        ScriptedModel(script=lambda _: "the gist"), trigger=("messages", 5), keep=("messages", 3)
    )
    agent = create_agent(
        echo_model(), checkpointer=weekly_saver(location, clock), middleware=[summarizer]
    )
    say(agent, "1", "a")
    say(agent, "2", "b")
    assert "the gist" in say(agent, "3", "b")[0]
    assert shown(agent, "c") == ["1", "re 1", "2", "re 2", "3", "re 3"]


def test_what_langchains_summarizer_replaced_stays_in_the_thread(location, clock):
    summarizer = SummarizationMiddleware(
        ScriptedModel(script=lambda _: "the gist"), trigger=("messages", 7), keep=("messages", 2)
    )
    saver = weekly_saver(location, clock)
    agent = create_agent(echo_model(), checkpointer=saver, middleware=[summarizer])
    for turn in range(12):
        state = say(agent, str(turn), "a")
    expected = [text for turn in range(12) for text in (str(turn), f"re {turn}")]
    assert len(state) < 9
    assert texts(saver.messages("a")) == shown(agent, "b") == expected


def test_what_deepagents_summarizer_replaced_stays_in_the_thread(folder, clock):
    gist = ScriptedModel(script=lambda _: "the gist")
    summarizer = summarization.SummarizationMiddleware(
        gist, backend=StateBackend(), trigger=("messages", 5), keep=("messages", 2)
    )
    saver, model = weekly_saver(folder, clock), echo_model()
    agent = create_deep_agent(model, checkpointer=saver, middleware=[summarizer])
    for turn in range(5):
        say(agent, str(turn), "a")
    expected = [text for turn in range(5) for text in (str(turn), f"re {turn}")]
    assert "the gist" in model.prompts[-1][1].text
    assert texts(saver.messages("a")) == shown(agent, "b") == expected


def test_the_replay_of_a_run_that_awaits_approval_is_a_request_that_openai_accepts(location, clock):
    @tool
    def publish() -> str:
        """Publish the report."""
        return "published"

    saver, approval = weekly_saver(location, clock), HumanInTheLoopMiddleware({"publish": True})
    model = ScriptedModel(script=[call("publish")])
    say(create_agent(model, [publish], checkpointer=saver, middleware=[approval]), "go", "a")
    clock.advance(days=1)
    with OpenAIServer() as server:
        model = ChatOpenAI(model="gpt-4o-mini", base_url=server.url, api_key="unused")
        say(create_agent(model, [publish], checkpointer=saver), "and today?", "b")
    assert server.refusals == []
    roles = [message["role"] for message in server.requests[0]["messages"]]
    assert roles == ["user", "assistant", "tool", "user"]
    assert "waiting in another conversation" in server.requests[0]["messages"][2]["content"]


def test_a_deep_agent_is_given_the_period_and_keeps_its_files_through_pruning(location, clock):
    model = ScriptedModel(
        script=[call("write_file", file_path="/plan.md", content="the plan"), *"abcd"]
    )
    saver = weekly_saver(location, clock)
    agent = create_deep_agent(model, checkpointer=saver)
    say(agent, "1", "first")
    clock.advance(days=5)
    assert say(agent, "2", "second")[::5] == ["1", "b"]
    clock.advance(days=5)
    assert say(agent, "3", "second") == ["2", "b", "3", "c"]
    assert texts(model.prompts[-1][1:]) == ["2", "b", "3"]
    assert say(agent, "4", "first") == ["4", "d"]
    saver.prune(["first"])
    assert "the plan" in str(agent.get_state(on("first")).values["files"]["/plan.md"])


def test_a_deep_agents_thread_is_not_trimmed_once_it_has_a_summary(location, clock):
    agent = create_deep_agent(echo_model(), checkpointer=weekly_saver(location, clock))
    say(agent, "1", "a")
    event = {"cutoff_index": 2, "summary_message": HumanMessage("the gist"), "file_path": None}
    agent.update_state(on("a"), {"_summarization_event": event})
    clock.advance(days=30)
    assert say(agent, "2", "a") == ["1", "re 1", "2", "re 2"]
