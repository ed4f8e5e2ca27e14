"""The demo's ten simulated days, run with and without this package, and the final examples."""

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

DAYS = 10
# With eight topics, the last two days repeat topics that are older than the lookback.
_TOPIC_COUNT = 8
_FACT = "By the way, our purchase order number is PO-48213."
_INSTRUCTIONS = (
    "When asked about the report, fetch it once, look up the topic in it, and save one short note "
    "of what you found. Use SQL for sums. Answer in a sentence."
)
_FOOD_QUESTION = "Is there anything that I should not eat?"
_DAY_NUMBER = re.compile(r"It is day (\d+)\.")
_NOTE_LINE = re.compile(r"^- \[\w+\] (.*)", re.MULTILINE)

Transcript = list[tuple[str, str]]
"""The lines of an example, each as a label and its text."""


class _RequestRecorder(BaseCallbackHandler):
    """Records the last prompt that was sent to the model, and any error from the model."""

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
    prompt: list[BaseMessage]
    """The last prompt that was sent to the model in this turn."""
    messages: list[BaseMessage]
    """The turn's messages, from the question to the answer."""

    @property
    def memory_report(self) -> dict[str, Any]:
        """What the middleware recorded about the prompt, such as the notes that it added."""
        return dict(self.messages[-1].response_metadata["hivemem"])

    @property
    def question_with_memory(self) -> str:
        """The question as the model received it, with notes and recalled messages added."""
        return split_turns(self.prompt)[-1][0].text

    @property
    def recalled(self) -> list[str]:
        """The user's messages that were added to the question, each after its date."""
        matches = RECALLED.finditer(self.question_with_memory)
        return [f"{match['when']}, {match['text']}" for match in matches]


class Simulation:
    """Runs the demo's agent. Call `run_days` first, because the examples use what it stores."""

    def __init__(self, model: BaseChatModel, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._first_day = datetime.now().astimezone() - timedelta(days=DAYS - 1)
        self._turns: list[_Turn] = []

    def run_days(self, report: str) -> Iterator[dict[str, object]]:
        """Ask one question on each day, and yield that day's row of the table."""
        meter = ModelMeter(None)
        baseline_thread: list[Any] = []
        for day, topic in zip(range(1, DAYS + 1), cycle(agent.pick_topics(report, _TOPIC_COUNT))):
            question = f'It is day {day}. What does the report say about "{topic}"?'
            if day == 1:
                question += f" {_FACT}"
            tool = agent.report_tool(report, day)
            turn = self._ask(question, day, [tool])
            baseline_thread, baseline_prompt = _run_without_memory(
                tool, [*baseline_thread, HumanMessage(question)]
            )
            yield {
                "Day": day,
                "Replayed": _replayed_days(turn.prompt),
                "Tokens": f"{meter.total(turn.prompt):,}",
                "Without": f"{meter.total(baseline_prompt):,}",
                "Pruned": _count_reports(turn.prompt) - sum(map(count_images, turn.prompt)),
                "Notes": len(turn.memory_report["notes"]),
                "Recalled": len(turn.memory_report["recalled"]),
            }

    def everyday_example(self) -> Transcript:
        """Mention a fact before an unrelated question, and need it some weeks later."""
        said = self._ask_as_ada("I'm allergic to peanuts. What is a good name for a cat?", 10)
        return [said[0], *self._ask_as_ada(_FOOD_QUESTION, 12, about="peanuts")]

    def changed_fact_example(self) -> Transcript:
        self._ask_as_ada("I live in Lisbon.", 14)
        self._ask_as_ada("I moved to Porto last weekend.", 20)
        return self._ask_as_ada("Where do I live?", 22, about="Lisbon|Porto")

    def forgetting_example(self) -> Transcript:
        request = self._ask_as_ada("Forget that I'm allergic to peanuts.", 24)
        answer = ("Agent", self._turns[-1].messages[-1].text)
        return [*request, answer, *self._ask_as_ada(_FOOD_QUESTION, 26, about="peanuts")]

    def note_example(self) -> Transcript:
        """Show the first note that was added to the last day's question."""
        last = self._turns[DAYS - 1]
        notes = _NOTE_LINE.findall(last.question_with_memory)
        return [("You", last.messages[0].text), ("Note", notes[0] if notes else "None was saved.")]

    def recall_example(self) -> Transcript:
        """Ask for a fact from the first day, which is older than the lookback."""
        turn = self._ask("What is our purchase order number?", DAYS, [])
        recalled = turn.recalled
        return [
            ("You", turn.messages[0].text),
            ("Recalled", recalled[0] if recalled else "Nothing."),
            ("Agent", turn.messages[-1].text),
        ]

    def table_example(self) -> Transcript:
        """Ask for a sum over a table that is too large for a prompt."""
        tool, total = agent.orders_tool()
        turn = self._ask("What is the total amount of all orders?", DAYS, [tool])
        transcript: Transcript = [("You", turn.messages[0].text)]
        for message in turn.messages[1:-1]:
            if message.name == tool.name:
                transcript.append(("Tool", message.text.partition("\nIt starts:")[0]))
            elif isinstance(message, AIMessage):
                queries = (call["args"].get("query") for call in message.tool_calls)
                transcript += [("SQL", str(query)) for query in queries if query]
        return [
            *transcript,
            ("Agent", turn.messages[-1].text),
            ("Check", f"Python's own sum is {total}."),
        ]

    def _ask_as_ada(self, text: str, week: int, about: str | None = None) -> Transcript:
        """Write as another user, in a week of the past year. Show what is recalled on a subject."""
        turn = self._ask(text, 7 * week - 365, [], user_id="ada")
        transcript = [(f"Week {week}", text)]
        if about:
            recalled = [line for line in turn.recalled if re.search(about, line)]
            transcript += [("Recalled", line) for line in recalled or [f"Nothing about {about}."]]
        return transcript

    def _ask(
        self, question: str, day: int, tools: Sequence[BaseTool], user_id: str | None = None
    ) -> _Turn:
        """Open the memory as a new process would, and ask in a new thread."""
        now = self._first_day + timedelta(days=day - 1, seconds=len(self._turns))
        recorder = _RequestRecorder()
        window = MessageWindow(max_tokens=12_000, max_images=1, max_image_side=512)
        with Notes(self._folder, project="demo", author="agent", clock=lambda: now) as notes:
            # The settings may name a shared Chroma server, which the demo must not write to.
            storage = notes.store._storage
            storage.set_vectors(
                storage.vectors.embeddings if storage.vectors else None, chroma=None
            )
            with Hive(
                lookback_days=7, recall_tokens=700, clock=lambda: now, notes=notes, window=window
            ) as hive:
                graph = create_agent(
                    self._model,
                    tools,
                    system_prompt=_INSTRUCTIONS,
                    checkpointer=hive.saver,
                    store=hive.store,
                    middleware=hive.middleware(),
                )
                try:
                    state = graph.invoke(
                        {"messages": [HumanMessage(question)]},
                        {
                            "configurable": {"thread_id": len(self._turns), "user_id": user_id},
                            "callbacks": [recorder],
                            "recursion_limit": 60,
                        },
                    )
                except Exception as error:
                    if error is recorder.error or isinstance(error, GraphRecursionError):
                        raise HiveMemError(f"the model did not answer: {error}") from None
                    raise
        self._turns.append(_Turn(recorder.messages, split_turns(state["messages"])[-1]))
        return self._turns[-1]


def _run_without_memory(tool: BaseTool, thread: list[Any]) -> tuple[list[Any], list[BaseMessage]]:
    """Run one day without this package, and return the updated thread and the last prompt.

    This always uses the scripted model, because a real one would reject so large a prompt.
    """
    recorder = _RequestRecorder()
    graph = create_agent(ScriptedModel(), tools=[tool], system_prompt=_INSTRUCTIONS)
    state = graph.invoke({"messages": thread}, {"callbacks": [recorder]})
    return state["messages"], recorder.messages


def _replayed_days(prompt: list[BaseMessage]) -> str:
    """Return the range of earlier days that a prompt holds, such as "2-8"."""
    days = [day for turn in split_turns(prompt)[1:-1] for day in _DAY_NUMBER.findall(turn[0].text)]
    return "-".join(dict.fromkeys(days[:1] + days[-1:])) or "none"


def _count_reports(prompt: list[BaseMessage]) -> int:
    return sum(message.type == "tool" and message.name == agent.REPORT_TOOL for message in prompt)
