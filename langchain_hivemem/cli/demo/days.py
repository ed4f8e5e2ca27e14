"""The demo's ten days, with this package and without it, and the questions that follow them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import cycle
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphRecursionError

from langchain_hivemem import Hive, MessageWindow, Notes
from langchain_hivemem.cli.demo import agent
from langchain_hivemem.cli.demo.agent import RECALLED, ScriptedModel
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.messages.counting import ModelMeter
from langchain_hivemem.messages.images import count_images
from langchain_hivemem.messages.turns import split_turns
from langchain_hivemem.store.store import catalog_of

DAYS = 10
_TOPICS = 8  # The last two days come back to topics that have left the lookback.
_FACT = "By the way, our purchase order number is PO-48213."
_INSTRUCTIONS = (
    "When asked about the report, fetch it once, look up the topic in it, and save one short note "
    "of what you found. Use SQL for sums. Answer in a sentence."
)
_DAY = re.compile(r"It is day (\d+)\.")
_NOTE = re.compile(r"^- \[\w+\] (.*)", re.MULTILINE)

Scene = list[tuple[str, str]]
"""Who said or did each thing, and what."""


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


@dataclass(frozen=True)
class _Turn:
    sent: list[BaseMessage]
    """The last request to the model."""
    messages: list[BaseMessage]
    """From the question to the answer."""

    @property
    def report(self) -> dict[str, Any]:
        return dict(self.messages[-1].response_metadata["hivemem"])

    @property
    def supplied(self) -> str:
        """The question as the model got it, with its notes and recalled messages."""
        return split_turns(self.sent)[-1][0].text


class Story:
    def __init__(self, model: BaseChatModel, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._first_day = datetime.now().astimezone() - timedelta(days=DAYS - 1)
        self._turns: list[_Turn] = []

    def days(self, text: str) -> Iterator[dict[str, object]]:
        """Yield a row of the table for each day."""
        meter = ModelMeter(None)
        plain_thread: list[Any] = []
        for day, topic in zip(range(1, DAYS + 1), cycle(agent.topics(text, _TOPICS))):
            question = f'It is day {day}. What does the report say about "{topic}"?'
            question += f" {_FACT}" * (day == 1)
            tool = agent.report_tool(text, day)
            turn = self._ask(question, day, [tool])
            plain_thread, plain_sent = _without_memory(
                tool, [*plain_thread, HumanMessage(question)]
            )
            yield {
                "Day": day,
                "Replayed": _replayed_days(turn.sent),
                "Tokens": f"{meter.total(turn.sent):,}",
                "Without": f"{meter.total(plain_sent):,}",
                "Pruned": _reports_fetched(turn.sent) - sum(map(count_images, turn.sent)),
                "Notes": len(turn.report["notes"]),
                "Recalled": len(turn.report["recalled"]),
            }

    def note(self) -> Scene:
        """Return the note that the last day's question brought first."""
        last = self._turns[DAYS - 1]
        notes = _NOTE.findall(last.supplied)
        return [("You", last.messages[0].text), ("Note", notes[0] if notes else "None was saved.")]

    def fact(self) -> Scene:
        """Ask for what was said on the first day, which has left the lookback."""
        turn = self._ask("What is our purchase order number?", DAYS, [])
        recalled = [
            f"{found['when']}, {found['text']}" for found in RECALLED.finditer(turn.supplied)
        ]
        return [
            ("You", turn.messages[0].text),
            ("Recalled", recalled[0] if recalled else "Nothing."),
            ("Agent", turn.messages[-1].text),
        ]

    def table(self) -> Scene:
        """Ask for a sum over a table that no prompt could hold."""
        tool, total = agent.orders_tool()
        turn = self._ask("What is the total amount of all orders?", DAYS, [tool])
        scene: Scene = [("You", turn.messages[0].text)]
        for message in turn.messages[1:-1]:
            if message.name == tool.name:
                scene.append(("Tool", message.text.partition("\nIt starts:")[0]))
            elif isinstance(message, AIMessage):
                queries = (call["args"].get("query") for call in message.tool_calls)
                scene += [("SQL", str(query)) for query in queries if query]
        return [
            *scene,
            ("Agent", turn.messages[-1].text),
            ("Check", f"Python's own sum is {total}."),
        ]

    def _ask(self, question: str, day: int, offered: Sequence[BaseTool]) -> _Turn:
        """Open the memory as a new process would, and ask in a new thread."""
        now = self._first_day + timedelta(days=day - 1, seconds=len(self._turns))
        request = _LastRequest()
        window = MessageWindow(max_tokens=12_000, max_images=1, max_image_side=512)
        with Notes(self._folder, project="demo", author="agent", clock=lambda: now) as notes:
            # The setting may name a team's server. Leave nothing there.
            catalog_of(notes.store).chroma = None
            with Hive(lookback_days=7, clock=lambda: now, notes=notes, window=window) as hive:
                agent = create_agent(
                    self._model,
                    offered,
                    system_prompt=_INSTRUCTIONS,
                    checkpointer=hive.saver,
                    store=hive.store,
                    middleware=hive.middleware(),
                )
                try:
                    state = agent.invoke(
                        {"messages": [HumanMessage(question)]},
                        {
                            "configurable": {"thread_id": len(self._turns)},
                            "callbacks": [request],
                            "recursion_limit": 60,
                        },
                    )
                except Exception as error:
                    if error is request.error or isinstance(error, GraphRecursionError):
                        raise HiveMemError(f"the model did not answer: {error}") from None
                    raise
        self._turns.append(_Turn(request.messages, split_turns(state["messages"])[-1]))
        return self._turns[-1]


def _without_memory(tool: BaseTool, thread: list[Any]) -> tuple[list[Any], list[BaseMessage]]:
    """Return the thread after the day, and its last request. A real model would refuse its size."""
    request = _LastRequest()
    agent = create_agent(ScriptedModel(), tools=[tool], system_prompt=_INSTRUCTIONS)
    state = agent.invoke({"messages": thread}, {"callbacks": [request]})
    return state["messages"], request.messages


def _replayed_days(sent: list[BaseMessage]) -> str:
    days = [day for turn in split_turns(sent)[1:-1] for day in _DAY.findall(turn[0].text)]
    return "-".join(dict.fromkeys(days[:1] + days[-1:])) or "none"


def _reports_fetched(sent: list[BaseMessage]) -> int:
    return sum(message.type == "tool" and message.name == agent.REPORT for message in sent)
