import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

from langchain_hivemem import HiveMemError, TaskMemory
from tests.support.models import ScriptedModel
from tests.task_memory.samples import (
    LONG,
    MARKER,
    UNKNOWN_HANDLE,
    call_memory_tool,
    call_tool,
    handle_in,
    returning,
)

ANN, BOB = {"user_id": "ann"}, {"user_id": "bob"}
ARGUMENTS = {
    "memory_read": {},
    "memory_search": {"query": "harbour"},
    "memory_sql": {"query": "SELECT * FROM data"},
    "memory_query": {"question": "What?"},
    "memory_summarize": {},
    "memory_extract": {"format": "csv", "fields": ["name"]},
    "memory_save": {"path": "out.txt"},
}


@tool
def echo(text: str) -> str:
    """Say it again."""
    return text[:100]


@pytest.mark.parametrize("other", [BOB, {}], ids=["another user", "no user"])
def test_no_route_opens_another_users_handle(location, tmp_path, other):
    llm = ScriptedModel(script=[])
    with TaskMemory(location, llm=llm, save_dir=tmp_path / "out", embeddings=False) as memory:
        handle = handle_in(call_tool(memory.wrap(returning(MARKER + LONG)), ANN))
        unknown = call_memory_tool(memory, "memory_read", other, handle=UNKNOWN_HANDLE).content

        answers = [
            call_memory_tool(memory, name, other, handle=handle, user_id="ann", **arguments)
            for name, arguments in ARGUMENTS.items()
        ]
        answers.append(call_tool(memory.wrap(echo, accepts=["text"]), other, text=handle))

        assert {answer.content for answer in answers} == {unknown.replace(UNKNOWN_HANDLE, handle)}
        assert MARKER in call_memory_tool(memory, "memory_read", ANN, handle=handle).content
        assert MARKER in memory.load(handle).text


def test_a_handle_made_with_no_user_opens_for_all_but_what_is_made_from_it_does_not(stored):
    shared = stored.put("n\n1\n2\n")

    made = call_memory_tool(
        stored, "memory_sql", ANN, handle=shared, query="FROM data", as_handle=True
    )

    assert call_memory_tool(stored, "memory_read", BOB, handle=shared).status == "success"
    assert call_memory_tool(stored, "memory_read", BOB, handle=handle_in(made)).status == "error"


def test_put_inside_a_run_belongs_to_the_runs_user(memory):
    @tool
    def export() -> str:
        """Export."""
        return memory.put("hers")

    handle = call_tool(export, ANN).content

    assert call_memory_tool(memory, "memory_read", ANN, handle=handle).status == "success"
    assert call_memory_tool(memory, "memory_read", BOB, handle=handle).status == "error"


def test_require_user_refuses_a_run_with_none_before_the_tool_runs():
    memory, calls = TaskMemory(":memory:", require_user=True), []

    @tool
    def charge() -> str:
        """Charge."""
        calls.append(1)
        return "done"

    with pytest.raises(HiveMemError, match="user_id"):
        call_tool(memory.wrap(charge))
    with pytest.raises(HiveMemError, match="user_id"):
        call_memory_tool(memory, "memory_read", handle=memory.put("shared"))
    assert calls == []
    assert call_tool(memory.wrap(charge), ANN).content == "done"


async def test_require_user_refuses_an_agents_run_before_its_model_is_called():
    model = ScriptedModel(script=lambda messages: "Hello.")
    agent = create_agent(model, middleware=[TaskMemory(":memory:", require_user=True).middleware()])

    with pytest.raises(HiveMemError, match="user_id"):
        agent.invoke({"messages": ["Hi"]})
    with pytest.raises(HiveMemError, match="user_id"):
        await agent.ainvoke({"messages": ["Hi"]})
    assert model.prompts == []

    agent.invoke({"messages": ["Hi"]}, {"configurable": ANN})
    await agent.ainvoke({"messages": ["Hi"]}, {"configurable": ANN})
    assert len(model.prompts) == 2


@pytest.mark.parametrize(
    "read",
    [
        lambda memory, handle: memory.load(handle),
        lambda memory, handle: memory.search(handle, "hers"),
        lambda memory, handle: memory.sql(memory.put("n\n1"), f"FROM '{handle}'"),
    ],
    ids=["load", "search", "sql"],
)
def test_a_tools_own_read_opens_no_handle_of_another_user(memory, read):
    handle = memory.put("k,n\nhers,1\n", user_id=ANN["user_id"])
    reading = RunnableLambda(lambda _: read(memory, handle))
    assert reading.invoke(None, {"configurable": ANN})
    with pytest.raises(HiveMemError, match="there is no artifact"):
        reading.invoke(None, {"configurable": BOB})


def test_require_user_refuses_a_put_in_a_run_with_none():
    memory = TaskMemory(":memory:", require_user=True)
    builder = StateGraph(dict).add_node("n", lambda _: {"handle": memory.put("text")})
    graph = builder.add_edge(START, "n").compile()
    with pytest.raises(PermissionError, match="no user_id"):
        graph.invoke({})
    assert graph.invoke({}, {"configurable": ANN})["handle"] != memory.put("the operator's")
