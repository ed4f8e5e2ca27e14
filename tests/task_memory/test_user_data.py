import json
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain_core.tools import ToolException, tool
from langchain_core.utils.function_calling import convert_to_openai_tool

from langchain_hivemem import TaskMemory
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.memory import archive_of
from tests.support.models import ScriptedModel, call
from tests.task_memory.samples import LONG, MARKER, handle_in, png, returning


@dataclass
class Context:
    user_id: str


class BindingModel(ScriptedModel):
    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[convert_to_openai_tool(one) for one in tools])


def test_an_export_holds_the_bytes_of_a_users_artifacts_in_every_memory(stored, location, clock):
    given = [(LONG * 3).encode(), png(), "Köln;1\n".encode("utf-16"), b""]
    with TaskMemory(location, name="other", clock=clock) as other:
        for memory, data in zip((stored, other) * 2, given, strict=True):
            memory.put(data, user_id="ann", off_prompt=True)
            clock.advance(seconds=1)
    stored.put("his", user_id="bob")
    database = archive_of(stored).database

    records, contents = zip(*queries.export(database, "ann"), strict=True)

    assert [b"".join(content) for content in contents] == given
    assert json.loads(json.dumps(records))[1]["file"] == records[1]["handle"][-32:] + ".png"
    assert queries.count_user(database, "ann") == queries.delete_user(database, "ann") == 4
    assert [artifact.text for artifact in stored.artifacts()] == ["his"]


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
def test_a_run_whose_user_is_erased_stores_nothing_and_goes_on(stored, wrapped):
    @tool
    def secret(fail: bool) -> str:
        """Fetch a secret."""
        if fail:
            raise ToolException(MARKER)
        return MARKER

    @tool
    def export() -> str:
        """Export."""
        return stored.put("hers")

    def erasing(prompt):
        stored.delete_user("ann")
        return call("fetch")

    def results(*script):
        model, tools = BindingModel(script=[*script, "Done."]), [returning(LONG), secret, export]
        middleware = [] if wrapped else [stored.middleware(off_prompt={"secret": True})]
        if wrapped:
            tools = [stored.wrap(one, off_prompt=one is secret or None) for one in tools]
        agent = create_agent(model, tools, middleware=middleware)
        return agent.invoke({"messages": ["Go."]}, context=Context("ann"))["messages"]

    secret.handle_tool_error = True
    messages = results(
        erasing, call("secret", fail=False), call("secret", fail=True), call("export")
    )

    assert stored.artifacts() == []
    assert MARKER not in str(messages)
    assert all("erased" in message.content for message in messages[2:7:2])
    results(call("fetch"))
    assert len(stored.artifacts(user_id="ann")) == 1
