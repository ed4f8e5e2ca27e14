"""The demo's ten days, with this package and without it."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import cycle
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphRecursionError

from langchain_hivemem import HiveSaver, MessageWindow, Notes, TaskMemory
from langchain_hivemem.cli.demo import report
from langchain_hivemem.cli.demo.models import ScriptedModel
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.messages.counting import ModelMeter
from langchain_hivemem.messages.handles import HANDLE
from langchain_hivemem.messages.images import count_images
from langchain_hivemem.messages.turns import split_turns
from langchain_hivemem.store.store import catalog_of

DAYS = 10

_TOPICS = 8  # The last two days come back to topics that only a note still recalls.
_INSTRUCTIONS = (
    "Each day, fetch the report once, look up the topic in it, save one short note of what you "
    "found, and answer in a sentence."
)
_DAY = re.compile(r"It is day (\d+)\.")
_NOTE = re.compile(r"^- \[\w+\] \(\w+, (?P<date>[\d-]+).*?\) (?P<text>.*)", re.MULTILINE)


class _LastRequest(BaseCallbackHandler):
    def __init__(self) -> None:
        self.messages: list[BaseMessage] = []
        self.error: BaseException | None = None

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **kwargs: Any
    ) -> None:
        self.messages = messages[0]

    def on_llm_error(self, error: BaseException, **kwargs: Any) -> None:
        self.error = error


def work(text: str, model: BaseChatModel, folder: Path) -> Iterator[dict[str, object]]:
    """Yield a row of the table for each day."""
    first_day, meter = datetime.now().astimezone() - timedelta(days=DAYS - 1), ModelMeter(None)
    plain_thread: list[Any] = []
    for day, topic in zip(range(1, DAYS + 1), cycle(report.topics(text, _TOPICS))):
        question = f'It is day {day}. What does the report say about "{topic}"?'
        tool, now = report.report_tool(text, day), first_day + timedelta(days=day - 1)
        sent = _with_memory(model, tool, question, folder, now)
        plain_thread, plain_sent = _without_memory(tool, [*plain_thread, HumanMessage(question)])
        yield {
            "Day": day,
            "Replayed": _replayed_days(sent),
            "Tokens": f"{meter.total(sent):,}",
            "Without": f"{meter.total(plain_sent):,}",
            "Handle": _handle(sent),
            "Pruned": _reports_fetched(sent) - sum(map(count_images, sent)),
            "Note": _note(sent, first_day),
        }


def _with_memory(
    model: BaseChatModel, tool: BaseTool, question: str, folder: Path, now: datetime
) -> list[BaseMessage]:
    request = _LastRequest()
    with (
        HiveSaver(folder, lookback_days=7, history_key="demo", clock=lambda: now) as saver,
        Notes(folder, project="demo", author="agent", clock=lambda: now) as notes,
        TaskMemory(folder, clock=lambda: now) as memory,
    ):
        # The setting may name a team's server. Leave nothing there.
        catalog_of(notes.store).chroma = None
        window = MessageWindow(max_tokens=8000, max_images=1)
        agent = create_agent(
            model,
            tools=[tool],
            system_prompt=_INSTRUCTIONS,
            checkpointer=saver,
            store=notes.store,
            middleware=[memory.middleware(), notes.middleware(), window.middleware()],
        )
        try:
            agent.invoke(
                {"messages": [HumanMessage(question)]},
                {
                    "configurable": {"thread_id": f"{now:%F}"},
                    "callbacks": [request],
                    "recursion_limit": 60,
                },
            )
        except Exception as error:
            if error is request.error or isinstance(error, GraphRecursionError):
                raise HiveMemError(f"the model did not answer: {error}") from None
            raise
    return request.messages


def _without_memory(tool: BaseTool, thread: list[Any]) -> tuple[list[Any], list[BaseMessage]]:
    """Return the thread after the day, and its last request. A real model would refuse its size."""
    request = _LastRequest()
    agent = create_agent(ScriptedModel(), tools=[tool], system_prompt=_INSTRUCTIONS)
    state = agent.invoke({"messages": thread}, {"callbacks": [request]})
    return state["messages"], request.messages


def _replayed_days(sent: list[BaseMessage]) -> str:
    days = [day for turn in split_turns(sent)[1:-1] for day in _DAY.findall(turn[0].text)]
    return "-".join(dict.fromkeys(days[:1] + days[-1:])) or "none"


def _handle(sent: list[BaseMessage]) -> str:
    found = HANDLE.search(" ".join(message.text for message in split_turns(sent)[-1]))
    return f"…/{found['namespace'][:8]}…" if found else "none"


def _reports_fetched(sent: list[BaseMessage]) -> int:
    return sum(message.type == "tool" and message.name == report.TOOL_NAME for message in sent)


def _note(sent: list[BaseMessage], first_day: datetime) -> str:
    if not (note := _NOTE.search(sent[0].text)):
        return "none"
    day = (datetime.fromisoformat(note["date"]).date() - first_day.date()).days + 1
    return f"day {day}: {note['text'][:11].rstrip()}…"
