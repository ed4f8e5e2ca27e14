"""Every tool of the package keeps to the JSON Schema that strict tool use takes."""

import pytest

from langchain_hivemem import Hive, TaskMemory
from tests.support.models import ScriptedModel

# What both Claude and OpenAI take. OpenAI also wants every property to be required.
KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "anyOf", "enum"}
KEYWORDS |= {"const", "default", "description", "title"}
CLAUDES_MOST = {"tools": 20, "optional": 24, "unions": 16}


@pytest.fixture
def tools(folder, tmp_path):
    llm = ScriptedModel(script=[])
    with (
        TaskMemory(folder, llm=llm, save_dir=tmp_path) as memory,
        Hive(folder, project="p", task_memory=memory) as hive,
    ):
        tools = [tool for each in hive.middleware() for tool in getattr(each, "tools", ())]
        assert {"forget_note", "read_conversation", "memory_save"} < {tool.name for tool in tools}
        yield tools


def schemas_in(schema):
    yield schema
    items = [schema["items"]] if "items" in schema else []
    for inner in (*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *items):
        yield from schemas_in(inner)


def assert_strict(name, parameters):
    for schema in schemas_in(parameters):
        assert set(schema) <= KEYWORDS, name
        assert ("type" in schema) != ("anyOf" in schema), name
        assert schema.get("type") != "object" or schema["additionalProperties"] is False, name


def test_claude_takes_every_tool_as_strict_and_all_of_them_at_once(tools):
    from langchain_anthropic import ChatAnthropic

    model = ChatAnthropic(model="claude-opus-5-5", api_key="none")
    sent = model.bind_tools(tools, strict=True).kwargs["tools"]

    for each in sent:
        assert each["strict"]
        assert_strict(each["name"], each["input_schema"])
    schemas = [schema for each in sent for schema in schemas_in(each["input_schema"])]
    optional = sum(len(s.get("properties", ())) - len(s.get("required", ())) for s in schemas)
    assert len(tools) == len(sent) <= CLAUDES_MOST["tools"]
    assert optional <= CLAUDES_MOST["optional"]
    assert sum("anyOf" in schema for schema in schemas) <= CLAUDES_MOST["unions"]


def test_openai_takes_every_tool_as_strict(tools):
    from langchain_openai import ChatOpenAI

    sent = ChatOpenAI(model="gpt-4o", api_key="none").bind_tools(tools, strict=True).kwargs["tools"]

    for function in (each["function"] for each in sent):
        assert_strict(function["name"], function["parameters"])
        for schema in schemas_in(function["parameters"]):
            assert set(schema.get("required", ())) == set(schema.get("properties", ()))
