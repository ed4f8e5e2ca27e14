"""Who may access an artifact, and what happens when its owner is exported or erased."""

import json
from dataclasses import dataclass
from datetime import timedelta
from zipfile import ZipFile

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import ToolException, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, StateGraph

from langchain_hivemem import Hive, HiveMemError, TaskMemory
from tests.support.models import ScriptedModel, call
from tests.task_memory.samples import (
    LONG,
    MARKER,
    UNKNOWN_HANDLE,
    call_memory_tool,
    call_tool,
    handle_in,
    png,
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


@dataclass
class Context:
    user_id: str


class BindingModel(ScriptedModel):
    """A model that converts its tools to schemas, as a provider's model does."""

    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])


def run_in_graph(configurable, action):
    """Call `action` in a graph's node, and return its result."""
    builder = StateGraph(dict).add_node("act", lambda _: {"result": action()})
    graph = builder.add_edge(START, "act").compile()
    return graph.invoke({}, {"configurable": configurable})["result"]


@tool
def echo(text: str) -> str:
    """Return the start of the text."""
    return text[:100]


@pytest.mark.parametrize("other", [BOB, {}], ids=["another user", "no user"])
def test_no_tool_opens_another_users_handle(location, tmp_path, other):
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


def test_an_artifact_with_no_owner_is_shared_but_one_derived_from_it_is_not(stored):
    shared = stored.put("n\n1\n2\n")

    derived = call_memory_tool(
        stored, "memory_sql", ANN, handle=shared, query="FROM data", as_handle=True
    )

    assert call_memory_tool(stored, "memory_read", BOB, handle=shared).status == "success"
    assert call_memory_tool(stored, "memory_read", BOB, handle=handle_in(derived)).status == "error"


def test_put_inside_a_run_belongs_to_the_runs_user(memory):
    @tool
    def export() -> str:
        """Export."""
        return memory.put("private")

    handle = call_tool(export, ANN).content

    assert call_memory_tool(memory, "memory_read", ANN, handle=handle).status == "success"
    assert call_memory_tool(memory, "memory_read", BOB, handle=handle).status == "error"


def test_require_user_rejects_a_run_without_a_user_before_the_tool_runs():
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


async def test_require_user_rejects_an_agents_run_before_its_model_is_called():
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
        lambda memory, handle: memory.search(handle, "private"),
        lambda memory, handle: memory.sql(memory.put("n\n1"), f"FROM '{handle}'"),
    ],
    ids=["load", "search", "sql"],
)
def test_code_in_a_run_cannot_read_another_users_artifact(memory, read):
    handle = memory.put("k,n\nprivate,1\n", user_id=ANN["user_id"])
    reader = RunnableLambda(lambda _: read(memory, handle))
    assert reader.invoke(None, {"configurable": ANN})
    with pytest.raises(HiveMemError, match="there is no artifact"):
        reader.invoke(None, {"configurable": BOB})


def test_require_user_rejects_put_in_a_run_without_a_user():
    memory = TaskMemory(":memory:", require_user=True)

    with pytest.raises(PermissionError, match="no user_id"):
        run_in_graph({}, lambda: memory.put("text"))
    assert run_in_graph(ANN, lambda: memory.put("text")) != memory.put("outside a run")


@pytest.mark.parametrize("caller", [BOB, {}], ids=["another user", "no user"])
def test_a_run_cannot_store_for_another_user_or_erase_them(memory, caller):
    handle = run_in_graph(ANN, lambda: memory.put("text", user_id="ann"))

    with pytest.raises(PermissionError, match="only for its own user"):
        run_in_graph(caller, lambda: memory.put("text", user_id="ann"))
    with pytest.raises(PermissionError, match="only its own user"):
        run_in_graph(caller, lambda: memory.delete_user("ann"))
    assert [artifact.handle for artifact in memory.artifacts()] == [handle]


def test_a_run_with_no_user_can_load_only_shared_artifacts(memory):
    shared, private = memory.put("shared"), memory.put("private", user_id="ann")

    assert run_in_graph({}, lambda: memory.load(shared).text) == "shared"
    with pytest.raises(HiveMemError, match="there is no artifact"):
        run_in_graph({}, lambda: memory.load(private))


@pytest.mark.parametrize("caller", [ANN, {}], ids=["a user", "no user"])
@pytest.mark.parametrize(
    "delete_all",
    [
        lambda memory, handles: sum(map(memory.delete, handles)),
        lambda memory, _: memory.delete_thread("1"),
        lambda memory, _: memory.expire(timedelta(days=1)),
    ],
    ids=["delete", "delete_thread", "expire"],
)
def test_a_run_lists_and_deletes_only_its_users_artifacts(stored, clock, caller, delete_all):
    def put_as(owner):
        return run_in_graph({**owner, "thread_id": "1"}, lambda: stored.put("text"))

    def listed(**filters):
        return {artifact.handle for artifact in stored.artifacts(**filters)}

    callers_handle = put_as(caller)
    others = {put_as(owner) for owner in (ANN, BOB, {}) if owner != caller}
    clock.advance(days=2)

    assert run_in_graph(caller, listed) == {callers_handle}
    assert run_in_graph(caller, lambda: listed(user_id="bob")) == set()
    assert run_in_graph(caller, lambda: delete_all(stored, [callers_handle, *others])) == 1
    assert listed() == others


def test_an_export_contains_a_users_artifacts_from_every_memory(stored, location, clock, tmp_path):
    contents = [(LONG * 3).encode(), png(), "Köln;1\n".encode("utf-16"), b""]
    with TaskMemory(location, name="other", clock=clock) as other:
        for memory, data in zip((stored, other) * 2, contents, strict=True):
            memory.put(data, user_id="ann", off_prompt=True)
            clock.advance(seconds=1)
    stored.put("Bob's text", user_id="bob")

    with Hive(location, clock=clock) as hive:
        counts = hive.export_user("ann", tmp_path / "ann.zip")

    with ZipFile(tmp_path / "ann.zip") as export:
        records = [json.loads(line) for line in export.read("artifacts.jsonl").splitlines()]
        assert [export.read(record["file"]) for record in records] == contents
    assert records[1]["file"] == f"artifacts/{records[1]['handle'][-32:]}.png"
    assert counts["artifacts"] == stored.delete_user("ann") == 4
    assert [artifact.text for artifact in stored.artifacts()] == ["Bob's text"]


def test_a_user_in_the_runs_context_owns_the_artifact(memory):
    def last_result(user_id, step):
        model = ScriptedModel(script=[step, "Done."])
        agent = create_agent(model, [returning(LONG)], middleware=[memory.middleware()])
        return agent.invoke({"messages": ["Go."]}, context=Context(user_id))["messages"][2]

    handle = handle_in(last_result("ann", call("fetch")))

    assert last_result("bob", call("memory_read", handle=handle)).status == "error"
    assert last_result("ann", call("memory_read", handle=handle)).status == "success"
    assert [artifact.handle for artifact in memory.artifacts(user_id="ann")] == [handle]
    assert memory.artifacts(user_id="bob") == []


@pytest.mark.parametrize("wrapped", [False, True], ids=["middleware", "wrap"])
def test_a_run_whose_user_is_erased_continues_but_stores_nothing(stored, wrapped):
    @tool
    def secret(fail: bool) -> str:
        """Fetch a secret."""
        if fail:
            raise ToolException(MARKER)
        return MARKER

    @tool
    def export() -> str:
        """Export."""
        return stored.put("private")

    def erase_then_fetch(prompt):
        stored.delete_user("ann")
        return call("fetch")

    def run_agent(*script):
        model, tools = BindingModel(script=[*script, "Done."]), [returning(LONG), secret, export]
        middleware = [] if wrapped else [stored.middleware(off_prompt={"secret": True})]
        if wrapped:
            tools = [
                stored.wrap(original, off_prompt=original is secret or None) for original in tools
            ]
        agent = create_agent(model, tools, middleware=middleware)
        return agent.invoke({"messages": ["Go."]}, context=Context("ann"))["messages"]

    secret.handle_tool_error = True
    messages = run_agent(
        erase_then_fetch, call("secret", fail=False), call("secret", fail=True), call("export")
    )

    assert stored.artifacts() == []
    assert MARKER not in str(messages)
    assert all("erased" in message.content for message in messages[2:7:2])
    run_agent(call("fetch"))
    assert len(stored.artifacts(user_id="ann")) == 1
