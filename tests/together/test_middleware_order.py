"""The order of the package's own middleware makes no difference to the prompt."""

import asyncio
import itertools
import random
from functools import partial
from unittest import mock

import pytest
from langchain.agents import create_agent

from langchain_hivemem import Hive, MessageWindow
from langchain_hivemem.messages.counting import ModelMeter
from tests.checkpoints.graphs import on
from tests.support.models import ScriptedModel, call

MAX_TOKENS = 2500


def fetch(rows: list[dict] | None = None, text: str = "") -> str:
    """Fetch the report."""
    return "a line of the report\n" * 2000


def reply(prompt):
    return call("fetch") if prompt[-1].type == "human" else "The weather is mild today. " * 60


def parts_alone(hive):
    window = MessageWindow(
        max_tokens=MAX_TOKENS, summarizer=ScriptedModel(script=lambda _: "Mild.")
    )
    task_memory = hive.task_memory.middleware(accepts={"fetch": ["rows", "text"]})
    return [task_memory, hive.notes.middleware(), window.middleware()]


def prompts_for(middleware_of, order, is_async, clock):
    ids = random.Random(0)
    same_ids = mock.patch("secrets.token_hex", lambda size: ids.randbytes(size).hex())
    with same_ids, Hive(":memory:", project="shop", max_tokens=MAX_TOKENS, clock=clock) as hive:
        hive.notes.remember("Answer briefly. " * 10, pinned=True)
        hive.notes.remember("The weather report is published at noon")
        model, middleware = ScriptedModel(script=reply), middleware_of(hive)
        agent = create_agent(
            model, [fetch], checkpointer=hive.saver, middleware=[middleware[n] for n in order]
        )
        for day in range(10):
            arguments = {"messages": [f"What is the weather report on day {day}?"]}, on("chat")
            # Otherwise a race decides whether the question counts in the word statistics.
            run = partial(agent.ainvoke if is_async else agent.invoke, durability="sync")
            asyncio.run(run(*arguments)) if is_async else run(*arguments)
    assert max(map(ModelMeter(None).total, model.prompts)) <= MAX_TOKENS
    return [[message.text for message in prompt] for prompt in model.prompts]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(("middleware_of", "count"), [(Hive.middleware, 2), (parts_alone, 3)])
def test_every_order_gives_the_same_prompts(middleware_of, count, is_async, clock, monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    orders = itertools.permutations(range(count))
    first, *others = (prompts_for(middleware_of, order, is_async, clock) for order in orders)
    text = "\n".join(first[-1])
    assert ("Answer briefly" in text, "at noon" in text) == (True, True)
    assert len(first[-1]) < 20
    assert others == [first] * len(others)


def test_every_order_cuts_a_long_conversation_in_the_same_place_without_a_checkpointer(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    turns = [(role, f"The weather on day {n}. " * 6) for n in range(60) for role in ("human", "ai")]
    model = ScriptedModel(script=lambda _: "Mild.")
    with Hive(":memory:", project="shop") as hive:
        hive.notes.remember_many({"text": f"The weather was {n} degrees. " * 5} for n in range(20))
        for order in itertools.permutations(range(3)):
            middleware = parts_alone(hive)
            agent = create_agent(model, [fetch], middleware=[middleware[n] for n in order])
            agent.invoke({"messages": [*turns, "How was the weather?"]})
    [prompt] = {tuple(message.text for message in prompt) for prompt in model.prompts}
    assert "degrees" in prompt[0]
    assert len(prompt) < len(turns)
