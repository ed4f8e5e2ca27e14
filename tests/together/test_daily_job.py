"""The four parts, put together by hand, with a new process for each day."""

import re
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from langchain_hivemem import HiveSaver, MessageWindow, Notes, TaskMemory
from langchain_hivemem.messages.turns import HANDLE
from tests.support import crashes
from tests.support.openai_server import OpenAIServer, tool_call


def daily_job(location, pipe, day, url):
    def clock():
        return datetime(2026, 3, 1, 6, tzinfo=UTC) + timedelta(days=day, minutes=day)

    def fetch_news() -> str:
        """Fetch today's news."""
        return f"Headline of day {day}. " + "More of the same. " * 2000

    notes, memory = Notes(location, project="news", clock=clock), TaskMemory(location, clock=clock)
    agent = create_agent(
        ChatOpenAI(model="gpt-4o-mini", base_url=url, api_key="unused"),
        tools=[fetch_news],
        system_prompt="You report the news.",
        checkpointer=HiveSaver(location, lookback_days=7, history_key="news-agent", clock=clock),
        store=notes.store,
        middleware=[
            memory.middleware(),
            notes.middleware(),
            MessageWindow(max_tokens=8000).middleware(),
        ],
    )
    config = {"configurable": {"thread_id": str(uuid4())}}
    pipe.send(agent.invoke({"messages": [f"Question {day}"]}, config)["messages"][-1].content)


def reporter(body):
    """Fetch the news. On day 9, read the oldest handle in the prompt instead."""
    last = body["messages"][-1]
    if last["role"] == "tool":
        return last["content"][:30]
    if last["content"] == "Question 9":
        return tool_call("memory_read", handle=HANDLE.search(str(body["messages"]))[0])
    return tool_call("fetch_news")


def test_day_9_sees_days_2_to_8_and_opens_a_handle_of_day_2(location):
    with OpenAIServer(reporter) as server:
        for day in range(1, 10):
            process, reader = crashes.start(daily_job, location, day=day, url=server.url)
            [answer] = crashes.received(reader)
            process.join()
    assert server.refusals == []
    assert re.findall(r"Question (\d)", str(server.requests[-1]["messages"])) == list("23456789")
    assert answer.startswith("Headline of day 2.")
