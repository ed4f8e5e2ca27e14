"""`Hive.wrap`, in graphs that are built by hand and in chains."""

import asyncio
import logging
import re
from unittest.mock import patch

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from langchain_hivemem import Hive, Notes
from tests.support.chats import (
    ask,
    ask_chain,
    build_agent,
    build_chain,
    build_graph,
    config_for,
    last_prompt,
    with_history,
)
from tests.support.models import ScriptedModel, call
from tests.support.openai_server import OpenAIServer

FACT, QUESTION = "I moved to Porto last weekend.", "Where do I live?"


@tool
def lookup(order: str) -> str:
    """Look up an order."""
    return f"Order {order} ships from Leipzig. " + "It is on its way. " * 30


def answer(prompt):
    if match := re.match(r"Look up (\w+)", prompt[-1].text):
        return AIMessage(
            "", tool_calls=[{"name": "lookup", "args": {"order": match[1]}, "id": match[1]}]
        )
    return "Noted."


class Helper(ScriptedModel):
    """A hive's `llm`, which summarizes, and learns one note for each call."""

    def __init__(self):
        super().__init__(script=self.reply)

    @staticmethod
    def reply(prompt):
        if re.match("Summarize|Merge", prompt[0].text):
            return "They talked about orders."
        return call("save_notes", notes=[{"type": "fact", "text": "The user lives in Porto."}])

    def calls(self, *, summaries):
        return [
            p for p in self.prompts if bool(re.match("Summarize|Merge", p[0].text)) == summaries
        ]


class SummariesOnly(Helper):
    @staticmethod
    def reply(prompt):
        reply = Helper.reply(prompt)
        return reply if isinstance(reply, str) else call("save_notes", notes=[])


def long_question(number):
    return f"Question {number}: " + f"tell me about topic{number} please. " * 25


def test_a_graph_gets_the_same_prompts_as_an_agent(clock, monkeypatch):
    # With embeddings, the nearly equal questions are not always ranked in the same order.
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")

    def prompts_of(build):
        model = ScriptedModel(script=answer)
        with Hive(
            ":memory:", project="p", max_tokens=3000, clock=clock, llm=SummariesOnly()
        ) as hive:
            notes = Notes(hive.store, project="p", user_id="ada", author="ada")
            # Random ids would differ in their number of tokens, which can move the window.
            with patch("secrets.token_hex", return_value="a" * 16):
                notes.remember("Prefers short answers", pinned=True)
            with patch("secrets.token_hex", return_value="b" * 16):
                notes.remember("Orders go to the office in Porto")
            graph, reports = build(hive, model, [lookup]), []
            for text in (FACT, "Look up A1"):
                ask(graph, text, "first")
            question = "When did I move to Porto?"
            for text in [question, "Look up B2", *map(long_question, range(10)), question]:
                reports.append(ask(graph, text, "second").response_metadata["hivemem"])
        texts = [[(m.type, re.sub(r"\[m[\d.]+\]", "", m.text)) for m in p] for p in model.prompts]
        return texts, [(r["kept"], r["dropped"], len(r["recalled"])) for r in reports]

    agent, graph = prompts_of(build_agent), prompts_of(build_graph)
    assert graph == agent
    last = str(graph[0][-1])
    for text in ("Prefers short answers", "They talked about orders", FACT, "to the office"):
        assert text in last


@pytest.mark.parametrize("kind", ["graph", "chain"])
def test_a_summary_survives_a_restart_and_is_deleted_with_its_conversation(location, kind):
    def open_hive():
        llm, model = SummariesOnly(), ScriptedModel(script=answer)
        hive = Hive(location, project="p", max_tokens=3000, llm=llm)
        if kind == "graph":
            graph = build_graph(hive, model)
            return hive, llm, model, lambda text: ask(graph, text, "t")
        return hive, llm, model, lambda text: ask_chain(build_chain(hive, model), text, "t")

    hive, llm, model, send = open_hive()
    with hive:
        number = 0
        while not llm.calls(summaries=True):
            send(long_question(number := number + 1))
        if kind == "graph":
            assert set(hive.saver.get(config_for("t"))["channel_values"]) == {"messages"}

    hive, llm, model, send = open_hive()
    with hive:
        send("And then?")
        assert "They talked about orders" in last_prompt(model)
        assert not llm.calls(summaries=True)
        hive.delete_thread("t")
        with hive._storage.database.read() as tx:
            assert tx.all("SELECT * FROM window_summaries") == []


def test_with_another_checkpointer_a_summary_is_still_reused():
    llm, model = SummariesOnly(), ScriptedModel(script=answer)
    with Hive(":memory:", project="p", max_tokens=3000, llm=llm) as hive:
        graph, number = build_graph(hive, model, checkpointer=InMemorySaver()), 0
        while not llm.calls(summaries=True):
            ask(graph, long_question(number := number + 1), "t")
        before = len(llm.calls(summaries=True))
        ask(graph, "And then?", "t")
        assert "They talked about orders" in last_prompt(model)
        assert len(llm.calls(summaries=True)) == before


def two_nodes(hive, model, checkpointer):
    chat = hive.wrap(model)

    def draft(state):
        return {"messages": [chat.invoke(state["messages"])]}

    def review(state):
        return {"messages": [chat.invoke([*state["messages"], "I want you to check the draft."])]}

    graph = StateGraph(MessagesState).add_sequence([draft, review]).add_edge(START, "draft")
    return graph.compile(checkpointer=checkpointer)


@pytest.mark.parametrize("saver", ["hive", "other", "none"])
def test_a_turn_of_several_model_nodes_is_learned_once(saver):
    llm, model = Helper(), ScriptedModel(script=["A draft.", "The final answer."])
    with Hive(":memory:", project="p", llm=llm) as hive:
        checkpointer = {"hive": hive.saver, "other": InMemorySaver(), "none": None}[saver]
        ask(two_nodes(hive, model, checkpointer), FACT, "t")
        hive._notes._wait_for_learning()
        assert len(Notes(hive.store, project="p", user_id="ada").history()) == 1
    [prompt] = llm.calls(summaries=False)
    assert FACT in prompt[-1].text
    assert "check the draft" not in prompt[-1].text
    assert saver != "hive" or "The final answer." in prompt[-1].text


def test_model_nodes_share_one_summary():
    llm, model = SummariesOnly(), ScriptedModel(script=lambda _: "Noted.")
    with Hive(":memory:", project="p", max_tokens=2000, llm=llm) as hive:
        graph = two_nodes(hive, model, hive.saver)
        for number in range(20):
            ask(graph, long_question(number), "t")
    summarized = "".join(prompt[-1].text for prompt in llm.calls(summaries=True))
    assert summarized.count("Question 0:") == 1


def test_a_chain_learns_what_the_user_said_and_not_its_template():
    llm, model = Helper(), ScriptedModel(script=answer)
    with Hive(":memory:", project="p", llm=llm) as hive:
        ask_chain(build_chain(hive, model, "I am a retrieved page.\n{q}"), FACT, "s")
        hive._notes._wait_for_learning()
        [note] = Notes(hive.store, project="p", user_id="ada").history()
        assert hive.history("s").transcript()[0].id in note.sources
    [prompt] = llm.calls(summaries=False)
    assert FACT in prompt[-1].text
    assert "retrieved page" not in prompt[-1].text


@pytest.mark.parametrize(
    "question", [HumanMessage(FACT), HumanMessage(FACT, id=None), ("user", FACT)]
)
def test_a_tool_loop_outside_a_graph_is_learned_once(question):
    llm, model = Helper(), ScriptedModel(script=[call("lookup", order="1"), "Noted."])
    with Hive(":memory:", project="p", llm=llm) as hive:
        chat, config = hive.wrap(model), {"configurable": {"user_id": "ada"}}
        messages = [question]
        messages.append(chat.invoke(messages, config))
        messages.append(ToolMessage("Found.", tool_call_id=messages[-1].tool_calls[0]["id"]))
        chat.invoke(messages, config)
    [prompt] = llm.calls(summaries=False)
    assert prompt[-1].text.count(FACT) == 1


@pytest.mark.parametrize("has_history", [False, True])
def test_the_callers_message_is_not_changed_and_can_start_another_turn(has_history):
    llm, question = Helper(), HumanMessage(FACT, id=None)
    with Hive(":memory:", project="p", llm=llm) as hive:
        chat = hive.wrap(ScriptedModel(script=answer))
        chat = with_history(chat, hive.history) if has_history else chat
        for _ in range(2):
            chat.invoke([question], {"configurable": {"user_id": "ada", "session_id": "s"}})
            hive._notes._wait_for_learning()
        assert len({m.id for m in hive.history("s").transcript()}) == 4 * has_history
    assert question.id is None
    assert [prompt[-1].text.count(FACT) for prompt in llm.prompts] == [1, 1]


def test_a_turn_that_the_caller_stores_afterwards_is_forgotten_with_its_note():
    with Hive(":memory:", project="p", llm=Helper()) as hive:
        history, question = hive.history("s", user_id="ada"), HumanMessage(FACT, id=None)
        reply = hive.wrap(ScriptedModel(script=answer)).invoke([question], config_for("s"))
        history.add_messages([question, reply])
        hive._notes._wait_for_learning()
        notes = Notes(hive.store, project="p", user_id="ada")
        assert len(notes.history()) == 1
        assert hive.forget([history.transcript()[0].id], user_id="ada") == 1
        assert notes.history() == []


def test_an_agent_with_the_middleware_and_a_wrapped_model_gets_its_memory_once():
    llm, model = Helper(), ScriptedModel(script=answer)
    with Hive(":memory:", project="p", llm=llm) as hive:
        Notes(hive.store, project="p", user_id="ada", author="ada").remember("Is deaf", pinned=True)
        agent = build_agent(hive, hive.wrap(model).with_config(tags=["main"]))
        ask(agent, FACT, "earlier")
        hive._notes._wait_for_learning()
        assert len(llm.prompts) == 1
        ask(agent, QUESTION, "t")
        asyncio.run(agent.ainvoke({"messages": [QUESTION]}, config_for("u")))
    for prompt in model.prompts[1:]:
        text = "\n".join(message.text for message in prompt)
        assert (text.count(FACT), text.count("Is deaf")) == (1, 1)


def test_a_turn_in_a_subgraph_is_learned_when_it_ends_after_an_interrupt():
    @tool
    def book() -> str:
        """Book a table."""
        return interrupt("Book it?")

    llm, model = SummariesOnly(), ScriptedModel(script=["Fine.", call("book"), "Booked."])
    with Hive(":memory:", project="p", llm=llm) as hive:
        inner = build_graph(hive, model, [book]).builder.compile()
        outer = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
        graph = outer.compile(checkpointer=hive.saver)
        ask(graph, "I am allergic to peanuts.", "earlier")
        hive._notes._wait_for_learning()
        ask(graph, "I need a table tonight. Where can I eat?", "t")
        hive._notes._wait_for_learning()
        assert len(llm.prompts) == 1
        graph.invoke(Command(resume="yes"), config_for("t"))
        assert "allergic to peanuts" in last_prompt(model)
    assert len(llm.prompts) == 2


@pytest.fixture
def hive():
    with Hive(":memory:", project="p") as hive:
        graph = build_graph(hive, ScriptedModel(script=answer))
        ask(graph, FACT, "earlier")
        ask(graph, "I moved to Oslo last weekend.", "bobs", user="bob")
        yield hive


ADA = {"configurable": {"user_id": "ada"}}


async def collect(chunks):
    return [chunk async for chunk in chunks]


@pytest.mark.parametrize("is_async", [False, True])
def test_it_streams_with_one_report(hive, is_async):
    chat = hive.wrap(GenericFakeChatModel(messages=iter(["You live in Porto."])))
    stream = chat.astream(QUESTION, ADA) if is_async else chat.stream(QUESTION, ADA)
    chunks = asyncio.run(collect(stream)) if is_async else list(stream)
    whole = chunks[0] + chunks[1:]
    assert len(chunks) > 3
    assert whole.text == "You live in Porto."
    assert whole.response_metadata["hivemem"]["recalled"] == [hive.saver.messages("earlier")[0].id]


def test_a_graph_streams_its_tokens(hive):
    chat = hive.wrap(GenericFakeChatModel(messages=iter(["You live in Porto."])))

    async def node(state):
        return {"messages": [await chat.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(hive.saver)
    stream = graph.astream({"messages": [QUESTION]}, config_for("t"), stream_mode="messages")
    chunks = [chunk for chunk, _ in asyncio.run(collect(stream))]
    assert "".join(chunk.text for chunk in chunks) == "You live in Porto."
    assert len(chunks[0].response_metadata["hivemem"]["recalled"]) == 1


def test_a_prompt_may_be_only_a_system_message(hive):
    Notes(hive.store, project="p", user_id="ada", author="ada").remember("Is deaf", pinned=True)
    chat = hive.wrap(ScriptedModel(script=lambda prompt: prompt[-1].text))
    reply = chat.invoke([SystemMessage("Greet the user.")], ADA)
    assert re.match("(?s)Greet the user.*Is deaf", reply.text)


@pytest.mark.parametrize("method", ["invoke", "ainvoke", "stream", "astream", "batch"])
def test_a_node_that_passes_its_own_config_keeps_the_runs_user(hive, method):
    model, own = ScriptedModel(script=answer), {"configurable": {"model": "small"}}
    chat = hive.wrap(model).with_retry().with_fallbacks([model])
    calls = {
        "invoke": lambda messages: chat.invoke(messages, own),
        "ainvoke": lambda messages: asyncio.run(chat.ainvoke(messages, own)),
        "stream": lambda messages: [*chat.stream(messages, own)][-1],
        "astream": lambda messages: asyncio.run(collect(chat.astream(messages, own)))[-1],
        "batch": lambda messages: chat.batch([messages], own)[0],
    }
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [calls[method](state["messages"])]})
    ask(graph.add_edge(START, "model").compile(hive.saver), QUESTION, "t")
    assert FACT in last_prompt(model)


def test_each_input_of_a_batch_has_its_own_user(hive):
    chat = hive.wrap(ScriptedModel(script=lambda prompt: prompt[-1].text))
    configs = [ADA, {"configurable": {"user_id": "bob"}}, {}]
    for replies in (
        chat.batch([QUESTION] * 3, configs),
        asyncio.run(chat.abatch([QUESTION] * 3, configs)),
    ):
        seen = [("Porto" in reply.text, "Oslo" in reply.text) for reply in replies]
        assert seen == [(True, False), (False, True), (False, False)]


class City(BaseModel):
    """A city."""

    name: str


def test_structured_output_and_fallbacks_keep_the_memory(hive):
    def fail(_):
        raise ConnectionError

    down, model = (
        ScriptedModel(script=fail),
        ScriptedModel(script=lambda _: call("City", name="Porto")),
    )
    structured = model.with_structured_output(City)
    for chat in (
        hive.wrap(model).with_structured_output(City),
        hive.wrap(structured),
        hive.wrap(down.with_structured_output(City).with_fallbacks([structured])),
        hive.wrap(down).with_fallbacks([hive.wrap(model)]).with_structured_output(City),
        hive.wrap(down).with_fallbacks([model]).with_structured_output(City),
        hive.wrap(down).with_fallbacks([hive.wrap(structured).with_config(tags=["backup"])]),
    ):
        model.prompts.clear()
        assert chat.invoke(QUESTION, ADA) == City(name="Porto")
        assert last_prompt(model).count(FACT) == 1
    output = hive.wrap(model).with_structured_output(City, include_raw=True).invoke(QUESTION, ADA)
    assert output["raw"].response_metadata["hivemem"]["recalled"]


def test_tools_that_were_bound_before_wrapping_count_towards_the_budget(hive):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    from langchain_hivemem.prompt.model import _Binding

    tools = hive.tools()
    expected = _Binding.of(None, tools, {}).tools
    for model in (
        ChatOpenAI(model="gpt-5", api_key="x"),
        ChatAnthropic(model="claude-sonnet-4-5", api_key="x"),
    ):
        assert _Binding.of(model.bind_tools(tools).with_retry(), (), {}).tools == expected
        binding = _Binding.of(model.with_structured_output(City, include_raw=True), (), {})
        assert str([binding.tools, binding.output_schemas]).count("A city.") == 1


def test_the_tools_of_a_configurable_model_count_towards_the_budget(hive):
    from langchain.chat_models import init_chat_model

    with OpenAIServer() as server:
        options = {"api_key": "key", "base_url": server.url}
        fixed = init_chat_model("gpt-4o-mini", **options)
        config = {"configurable": {"model": "gpt-4o-mini"}}
        bare, *with_tools = (
            hive.wrap(model).invoke("Hello", config).response_metadata["hivemem"]["tokens"]
            for model in (
                fixed,
                fixed.bind_tools(hive.tools()),
                init_chat_model(**options).bind_tools(hive.tools()),
                init_chat_model(**options).bind_tools(hive.tools()).with_retry(),
            )
        )
    assert len(set(with_tools)) == 1
    assert with_tools[0] > bare + 500


def test_it_refuses_what_it_cannot_wrap_or_serve(hive):
    chat = hive.wrap(ScriptedModel(script=answer))
    for model in (None, 3, chat):
        with pytest.raises(ValueError, match="chat model"):
            hive.wrap(model)
    with pytest.raises(ValueError, match=re.escape('pass state["messages"]')):
        chat.invoke({"messages": ["Hello"]})
    with Hive(":memory:", project="p", require_user=True) as strict, pytest.raises(PermissionError):
        strict.wrap(ScriptedModel(script=answer)).invoke("Hello")


@pytest.mark.parametrize("build", [build_agent, build_graph])
def test_recall_is_one_retriever_run_in_a_turn(hive, build, caplog):
    class Tracer(BaseCallbackHandler):
        def on_retriever_start(self, serialized, query, *, name, parent_run_id, **_):
            runs.append((name, query, parent_run_id is not None))

        def on_retriever_end(self, documents, **_):
            runs.append([document.page_content for document in documents])

    runs, model = [], ScriptedModel(script=[call("lookup", order="1"), "In Porto."])
    with caplog.at_level(logging.DEBUG, "langchain_hivemem"):
        config = config_for("t") | {"callbacks": [Tracer()]}
        build(hive, model, [lookup]).invoke({"messages": [QUESTION]}, config)
    assert runs == [("hivemem_recall", QUESTION, True), [FACT]]
    assert re.search(r"Scoring messages took [\d.]+ ms", caplog.text)
    assert not re.search("Porto|live|ada", " ".join(caplog.messages).replace("loading", ""))
