"""The three ways to give a model a hive's memory, each as a function that asks one question."""

import warnings

from langchain.agents import create_agent
from langchain_core.messages import SystemMessage
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

SYSTEM = "You are helpful."


def config_for(thread, user="ada", **more):
    return {"configurable": {"thread_id": thread, "user_id": user, **more}}


def build_agent(hive, model, tools=()):
    return create_agent(
        model,
        tools,
        system_prompt=SYSTEM,
        checkpointer=hive.saver,
        store=hive.store,
        middleware=hive.middleware(),
    )


def build_graph(hive, model, tools=(), checkpointer=None):
    tools = [*hive.tools(), *map(hive.task_memory.wrap, tools)]
    chat = hive.wrap(model).bind_tools(tools)

    def call_model(state):
        return {"messages": [chat.invoke([SystemMessage(SYSTEM), *state["messages"]])]}

    graph = StateGraph(MessagesState).add_node("model", call_model)
    graph.add_node("tools", ToolNode(tools)).add_edge("tools", "model")
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition)
    return graph.compile(checkpointer=checkpointer or hive.saver, store=hive.store)


def with_history(runnable, get_history, **keys):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RunnableWithMessageHistory is deprecated")
        return RunnableWithMessageHistory(runnable, get_history, **keys)


def build_chain(hive, model, template="{q}", get_history=None):
    prompt = ChatPromptTemplate([("system", SYSTEM), MessagesPlaceholder("h"), ("human", template)])
    return with_history(
        prompt | hive.wrap(model),
        get_history or hive.history,
        input_messages_key="q",
        history_messages_key="h",
    )


def ask(graph, text, thread, user="ada", **more):
    return graph.invoke({"messages": [text]}, config_for(thread, user, **more))["messages"][-1]


def ask_chain(chain, text, session, user="ada", **more):
    config = {"configurable": {"session_id": session, "user_id": user, **more}}
    return chain.invoke({"q": text}, config)


def last_prompt(model):
    return "\n".join(message.text for message in model.prompts[-1])
