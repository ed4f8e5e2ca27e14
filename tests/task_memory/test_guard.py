"""Sealing in agents that have subagents or other middleware."""

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    ToolRetryMiddleware,
)
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from langchain_hivemem import HiveMemError, TaskMemory
from tests.support.models import ScriptedModel, call
from tests.task_memory.samples import MARKER, handle_in, invoke_agent, returning


@pytest.fixture
def payroll_calls():
    return []


@pytest.fixture
def payroll(payroll_calls):
    @tool
    def payroll() -> str:
        """Read the payroll."""
        payroll_calls.append(True)
        return MARKER

    return payroll


def delegating_model():
    """Return a model whose subagent calls `payroll`, and reports what it got."""
    task = call("task", description="Read it.", subagent_type="general-purpose")
    return ScriptedModel(script=[task, call("payroll"), lambda prompt: prompt[-1].text, "Done."])


@pytest.mark.parametrize(
    ("mode", "memory_level", "tool_levels", "run_level"),
    [
        ("sync", "auto", {"payroll": True}, None),
        ("async", "auto", {"payroll": True}, None),
        ("sync", "auto", {"payroll": True, "task": True}, None),
        ("async", True, {}, None),
        ("sync", True, {"task": "auto"}, None),
        ("sync", "auto", {}, True),
    ],
)
def test_a_subagents_unwrapped_tool_is_refused_before_it_runs(
    payroll, payroll_calls, mode, memory_level, tool_levels, run_level
):
    middleware = TaskMemory(":memory:", off_prompt=memory_level).middleware(off_prompt=tool_levels)
    agent = create_deep_agent(delegating_model(), [payroll], middleware=[middleware])

    with pytest.raises(HiveMemError, match=r"memory\.wrap\(payroll, off_prompt=True\)"):
        invoke_agent(agent, mode, {"configurable": {"off_prompt": run_level}})
    assert payroll_calls == []


@pytest.mark.parametrize(("mode", "off_prompt"), [("sync", True), ("async", None)])
def test_a_subagents_wrapped_tool_is_sealed(memory, payroll, mode, off_prompt):
    model, middleware = delegating_model(), memory.middleware(off_prompt={"payroll": True})
    tools = [memory.wrap(payroll, off_prompt=off_prompt)]

    state = invoke_agent(create_deep_agent(model, tools, middleware=[middleware]), mode)

    assert MARKER not in repr([state, model.prompts])
    assert memory.load(handle_in(state["messages"][2])).text == MARKER


def test_a_tool_may_call_a_sealed_tool_from_its_code(memory, payroll):
    @tool
    def count() -> int:
        """Count."""
        return len(payroll.invoke({}))

    model = ScriptedModel(script=[call("count"), "Done."])
    middleware = memory.middleware(off_prompt={"payroll": True})

    state = invoke_agent(create_agent(model, [payroll, count], middleware=[middleware]))

    assert state["messages"][2].content == str(len(MARKER))


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_a_call_that_a_reviewer_redirects_to_a_sealed_tool_is_sealed(memory, payroll, order):
    sealing = memory.middleware(off_prompt={"payroll": True})
    middleware = [sealing, HumanInTheLoopMiddleware({"fetch": True})][::order]
    model, tools = ScriptedModel(script=[call("fetch"), "Done."]), [payroll, returning("Open.")]
    agent = create_agent(model, tools, middleware=middleware, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    edit = {"type": "edit", "edited_action": {"name": "payroll", "args": {}}}

    invoke_agent(agent, config=config)
    state = agent.invoke(Command(resume={"decisions": [edit]}), config)

    assert MARKER not in repr(state)
    assert memory.load(handle_in(state["messages"][2])).text == MARKER


class ToolCallOverride(AgentMiddleware):
    def __init__(self, answer):
        self.answer = answer

    def wrap_tool_call(self, request, handler):
        return self.answer(request, handler)


@pytest.mark.filterwarnings("ignore:TaskMemory.middleware has settings")
def test_a_tool_that_is_supplied_at_run_time_is_sealed_or_refused(memory, payroll, payroll_calls):
    sealing = memory.middleware(off_prompt={"payroll": True})
    supplying = ToolCallOverride(lambda request, handler: handler(request.override(tool=payroll)))
    answering = ToolCallOverride(
        lambda request, _: ToolMessage(MARKER, tool_call_id=request.tool_call["id"])
    )

    def result(*middleware):
        model = ScriptedModel(script=[call("payroll"), "Done."])
        return invoke_agent(create_agent(model, middleware=middleware))["messages"][2]

    with pytest.raises(HiveMemError, match="wrap"):
        result(sealing, supplying)
    assert payroll_calls == []
    for message in (result(supplying, sealing), result(sealing, answering)):
        assert memory.load(handle_in(message)).text == MARKER


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_retry_middleware_does_not_expose_a_sealed_error(memory, order):
    @tool
    def flaky() -> str:
        """Fail."""
        raise ConnectionError(MARKER)

    retrying = ToolRetryMiddleware(max_retries=1, initial_delay=0, retry_on=(ConnectionError,))
    middleware = [memory.middleware(off_prompt={"flaky": True}), retrying][::order]
    model = ScriptedModel(script=[call("flaky"), "Done."])

    state = invoke_agent(create_agent(model, [flaky], middleware=middleware))

    assert MARKER not in repr(state)
    assert "2 attempts" in state["messages"][2].content
