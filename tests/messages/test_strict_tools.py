"""Every tool in the package uses only the JSON Schema that strict tool calling supports."""

import pytest

from langchain_hivemem import Hive, TaskMemory
from tests.support.models import ScriptedModel

# The keywords that both Claude and OpenAI accept. OpenAI also needs every property to be required.
KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "anyOf", "enum"}
KEYWORDS |= {"const", "default", "description", "title"}
CLAUDE_LIMITS = {"tools": 20, "optional": 24, "unions": 16}


@pytest.fixture
def tools(folder, tmp_path):
    llm = ScriptedModel(script=[])
    with (
        TaskMemory(folder, llm=llm, save_dir=tmp_path) as memory,
        Hive(folder, project="p", task_memory=memory) as hive,
    ):
        tools = [
            tool for middleware in hive.middleware() for tool in getattr(middleware, "tools", ())
        ]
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


def test_all_tools_together_meet_claudes_strict_mode_limits(tools):
    from langchain_anthropic import ChatAnthropic

    model = ChatAnthropic(model="claude-opus-5-5", api_key="none")
    sent = model.bind_tools(tools, strict=True).kwargs["tools"]

    for definition in sent:
        assert definition["strict"]
        assert_strict(definition["name"], definition["input_schema"])
    schemas = [schema for definition in sent for schema in schemas_in(definition["input_schema"])]
    optional = sum(len(s.get("properties", ())) - len(s.get("required", ())) for s in schemas)
    assert len(tools) == len(sent) <= CLAUDE_LIMITS["tools"]
    assert optional <= CLAUDE_LIMITS["optional"]
    assert sum("anyOf" in schema for schema in schemas) <= CLAUDE_LIMITS["unions"]


def test_every_tool_meets_openais_strict_mode_rules(tools):
    from langchain_openai import ChatOpenAI

    sent = ChatOpenAI(model="gpt-4o", api_key="none").bind_tools(tools, strict=True).kwargs["tools"]

    for function in (definition["function"] for definition in sent):
        assert_strict(function["name"], function["parameters"])
        for schema in schemas_in(function["parameters"]):
            assert set(schema.get("required", ())) == set(schema.get("properties", ()))
