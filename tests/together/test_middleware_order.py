"""The order of the package's own middleware makes no difference to the prompt."""

import asyncio
import itertools
import re

import pytest
from langchain.agents import create_agent

from langchain_hivemem import Hive, MessageWindow
from langchain_hivemem.messages.counting import ModelMeter
from tests.checkpoints.graphs import on
from tests.support.models import ScriptedModel, call

MAX_TOKENS = 2500


def fetch() -> str:
    """Fetch the report."""
    return "a line of the report\n" * 2000


def reply(prompt):
    return call("fetch") if prompt[-1].type == "human" else "The weather is mild today. " * 60


def parts_alone(hive):
    window = MessageWindow(max_tokens=MAX_TOKENS)
    return [hive.task_memory.middleware(), hive.notes.middleware(), window.middleware()]


def prompts_for(middleware_of, order, is_async, clock):
    with Hive(":memory:", project="shop", max_tokens=MAX_TOKENS, clock=clock) as hive:
        hive.notes.remember("Answer briefly. " * 10, pinned=True)
        hive.notes.remember("The weather report is published at noon")
        model, middleware = ScriptedModel(script=reply), middleware_of(hive)
        agent = create_agent(
            model, [fetch], checkpointer=hive.saver, middleware=[middleware[n] for n in order]
        )
        for day in range(6):
            arguments = {"messages": [f"What is the weather report on day {day}?"]}, on("chat")
            asyncio.run(agent.ainvoke(*arguments)) if is_async else agent.invoke(*arguments)
    assert max(map(ModelMeter(None).total, model.prompts)) <= MAX_TOKENS
    random_ids = re.compile(r"\b\w*[a-z]\w*\d\w*\b|\b\d+[a-z]\w*\b|\b\d{4,}\b|mem[:_/-]+\w+")
    return [[random_ids.sub("ID", message.text) for message in prompt] for prompt in model.prompts]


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
