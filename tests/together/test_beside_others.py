"""A `Hive` together with deepagents, langmem and LangChain's own middleware."""

import pytest
from deepagents import create_deep_agent
from deepagents.backends import StoreBackend
from langchain.agents import create_agent
from langchain.agents import middleware as theirs
from langchain_core.tools import tool
from langmem import create_manage_memory_tool, create_search_memory_tool
from pydantic import BaseModel

from langchain_hivemem import Hive
from langchain_hivemem.messages.turns import HANDLE
from tests.checkpoints.graphs import on
from tests.support.models import ScriptedModel, call
from tests.support.versions import needs
from tests.together.test_hive import ORDER, QUESTION, Chat, Context

SALARY = "91500"


@pytest.fixture
def hive(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    with Hive(":memory:", project="shop") as hive:
        yield hive


@tool
def sales() -> str:
    """Export the sales."""
    return "region,amount\n" + "north,2\n" * 20_000


@tool
def payroll() -> str:
    """Export the payroll."""
    return f"name,salary\nAda,{SALARY}\n"


def add_up(prompt):
    handle = HANDLE.search("".join(message.text for message in prompt))[0]
    return call("memory_sql", handle=handle, query="SELECT sum(amount) FROM data")


def repeat(prompt):
    return prompt[-1].text


@pytest.mark.parametrize(
    "other",
    [
        theirs.TodoListMiddleware(),
        theirs.ContextEditingMiddleware(),
        theirs.ModelCallLimitMiddleware(run_limit=5),
        theirs.ToolCallLimitMiddleware(run_limit=5),
        theirs.ModelRetryMiddleware(),
        theirs.ToolRetryMiddleware(),
        theirs.ToolErrorMiddleware(lambda *_: "It failed."),
        theirs.ModelRefusalMiddleware(),
        theirs.PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True),
    ],
    ids=lambda other: type(other).__name__,
)
def test_recall_and_handles_work_after_langchains_middleware(hive, other):
    Chat(hive, before=[other]).say(ORDER, "first", "u1")
    chat = Chat(hive, [call("sales"), add_up, repeat], [sales], [other])
    assert "ZX-48213" in chat.say(QUESTION, "second", "u1")
    assert "40000" in chat.state["messages"][-1].text


def test_a_fallback_model_gets_the_same_prompt(hive):
    def fail(prompt):
        raise ConnectionError

    Chat(hive).say(ORDER, "first", "u1")
    spare = ScriptedModel(script=["Noted."])
    chat = Chat(hive, fail, before=[theirs.ModelFallbackMiddleware(spare)])
    assert "ZX-48213" in chat.say(QUESTION, "second", "u1")
    assert spare.prompts == chat.model.prompts
    assert chat.report["recalled"]


def test_what_was_redacted_is_recalled_as_redacted(hive):
    chat = Chat(hive, before=[theirs.PIIMiddleware("email")])
    chat.say("My invoice address is ada@example.com", "first", "u1")
    prompt = chat.say("What is my invoice address?", "second", "u1")
    assert "REDACTED_EMAIL" in prompt
    assert "ada@" not in prompt


@pytest.mark.filterwarnings("ignore:.*is in beta")
@pytest.mark.parametrize("loading", ["bind", "dispatch"])
@needs("langchain", "1.7.1")
def test_a_tool_that_is_found_by_search_stays_sealed(hive, loading):
    use = call("payroll") if loading == "bind" else call("call_tool", name="payroll", arguments={})
    chat = Chat(
        hive,
        [call("tool_search", query="payroll"), use, "Done."],
        [hive.task_memory.wrap(payroll, off_prompt=True)],
        [theirs.ToolSearchMiddleware(searchable_tools=["payroll"], loading=loading)],
    )
    prompt = chat.say("Run the payroll", "first", "u1")
    assert SALARY not in prompt
    assert SALARY in hive.task_memory.load(HANDLE.search(prompt)[0]).text


def test_a_structured_response_has_what_was_recalled(hive):
    class Order(BaseModel):
        number: str

    Chat(hive).say(ORDER, "first", "u1")
    model = ScriptedModel(script=[lambda prompt: call("Order", number=prompt[-1].text)])
    agent = create_agent(
        model, checkpointer=hive.saver, middleware=hive.middleware(), response_format=Order
    )
    state = agent.invoke({"messages": [QUESTION]}, on("second", user_id="u1"))
    assert "ZX-48213" in state["structured_response"].number


def test_a_subagent_queries_the_handle_that_its_parent_passes_on(hive):
    def delegate(prompt):
        handle = HANDLE.search(prompt[-1].text)[0]
        return call("task", subagent_type="analyst", description=f"Add up {handle}")

    analyst = {
        "name": "analyst",
        "description": "Answers questions about tables.",
        "system_prompt": "Use SQL.",
        "middleware": [hive.task_memory.middleware()],
    }
    agent = create_deep_agent(
        ScriptedModel(script=[call("sales"), delegate, add_up, repeat, repeat]),
        [sales],
        subagents=[analyst],
        checkpointer=hive.saver,
        middleware=hive.middleware(),
    )
    state = agent.invoke({"messages": ["What did we sell?"]}, on("first"), context=Context("u1"))
    assert "40000" in state["messages"][-1].text


def test_a_deep_agents_files_are_kept_in_the_store_and_erased_with_their_user(hive):
    script = [
        call("write_file", file_path="/plan.md", content="Ship on Friday"),
        "Saved.",
        call("read_file", file_path="/plan.md"),
        repeat,
    ]
    agent = create_deep_agent(
        ScriptedModel(script=script),
        backend=StoreBackend(namespace=lambda runtime: ("files", runtime.context.user_id)),
        checkpointer=hive.saver,
        store=hive.store,
        middleware=hive.middleware(),
    )
    for thread in ("first", "second"):
        state = agent.invoke({"messages": ["Go on"]}, on(thread), context=Context("u1"))
    assert "Ship on Friday" in state["messages"][-1].text
    assert hive.delete_user("u1", namespaces=[("files", "u1")])["items"] == 1


def test_erasing_warns_about_langmems_namespace_until_it_is_passed(hive):
    namespace = ("memories", "{user_id}")
    script = [
        call("manage_memory", content="Takes black tea"),
        call("search_memory", query="tea"),
        repeat,
    ]
    tools = [create_manage_memory_tool(namespace), create_search_memory_tool(namespace)]
    assert "Takes black tea" in Chat(hive, script, tools).say("Hello", "first", user_id="u1")
    with pytest.warns(UserWarning, match="memories"):
        hive.delete_user("u1")
    assert hive.delete_user("u1", namespaces=[("memories", "u1")])["items"] == 1


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_message_that_a_guardrail_blocked_is_not_recalled_or_searched(hive, durability):
    chat = Chat(hive, before=[theirs.PIIMiddleware("email", strategy="block")])
    chat.say(ORDER, "first", "u1")
    blocked = {"messages": ["Send the order to ada@example.com"]}
    with pytest.raises(theirs.PIIDetectionError):
        chat.agent.invoke(blocked, on("first"), context=Context("u1"), durability=durability)
    search = call("search_conversations", query="send the order")
    read = call("read_conversation", id=chat.state["messages"][0].id)

    prompt = Chat(hive, [search, read, "Done."]).say("Where do we send my order?", "second", "u1")

    assert prompt.count("ZX-48213") == 3
    assert "ada@" not in prompt
    assert "ada@" in hive.saver.search("send the order", thread_id="first")[0].passage
