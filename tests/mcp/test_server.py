import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from langchain.agents import create_agent
from langchain_core.utils.function_calling import convert_to_openai_tool
from mcp import Client, MCPError, StdioServerParameters

from langchain_hivemem import HiveSaver, Notes
from langchain_hivemem.mcp.server import create_server, create_tools
from tests.support.models import ScriptedModel
from tests.support.processes import hivemem, start_python

NOTE_TOOLS = ["remember_note", "search_notes", "get_context", "forget_note"]
CONVERSATION_TOOLS = ["search_conversations", "read_conversation"]
COMMAND = "from langchain_hivemem.cli import run; run()"


@pytest.fixture(autouse=True)
def no_embeddings(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")


@asynccontextmanager
async def connect(user=None, key=None, author="Ada", read_only=False):
    with Notes(project="shop", author=author, user_id=user) as notes:
        tools = create_tools(notes._notebook, key, read_only=read_only)
        async with Client(create_server(tools, "shop")) as client:
            yield client


async def call_tool(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result.content
    return result.content[0].text


async def tool_names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


def first_id(text):
    return re.search(r"[0-9a-f]{16}", text)[0]


async def test_two_servers_share_a_location_with_the_project_and_author_from_git(tmp_path):
    for command in ("init -q", "config user.name Ada", "remote add origin git@host.test:a/shop"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)

    def start_server(*options):
        arguments = ["-c", COMMAND, "mcp", *options]
        return Client(
            StdioServerParameters(
                command=sys.executable, args=arguments, cwd=tmp_path, env=dict(os.environ)
            )
        )

    async with start_server() as writer, start_server("--read-only", "--user", "bo") as reader:
        await asyncio.gather(
            *(call_tool(writer, "remember_note", text=f"Tea {n}") for n in range(5))
        )
        assert (await call_tool(reader, "get_context")).count("Ada) Tea") == 5
        assert await tool_names(reader) == ["search_notes", "get_context", *CONVERSATION_TOOLS]
    with Notes(project="host.test/a/shop") as notes:
        assert notes.stats().by_author == {"Ada": 5}


def test_the_server_answers_before_the_model_loads_and_prints_only_the_protocol(monkeypatch):
    monkeypatch.delenv("HIVEMEM_EMBEDDING_PROVIDER")
    code = """
        import sys
        from langchain_hivemem.cli import main
        from langchain_hivemem.notes.notebook import Notebook

        def context(*_):
            print("a library's noise", flush=True)
            return str([name for name in ("onnxruntime", "chromadb") if name in sys.modules])

        Notebook.context = context
        main()
    """
    server = start_python(code, "mcp", "--project", "shop", "--user", "ada")

    def ask(method, params, **rest):
        print(
            json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **rest}),
            file=server.stdin,
            flush=True,
        )
        return json.loads(server.stdout.readline())["result"] if rest else None

    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    initialized = ask("initialize", {**hello, "clientInfo": {"name": "test", "version": "1"}}, id=1)
    assert "project shop" in initialized["instructions"]
    ask("notifications/initialized", {})
    assert ask("tools/call", {"name": "get_context"}, id=2)["content"][0]["text"] == "[]"
    out, err = server.communicate(timeout=60)
    assert (server.returncode, out, "a library's noise" in err) == (0, "", True)


async def test_the_tools_have_the_langchain_schemas_and_declare_what_they_change():
    async with connect("ada") as client:
        listed = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert list(listed) == NOTE_TOOLS + CONVERSATION_TOOLS
    with Notes(project="shop") as notes, HiveSaver() as saver:
        for tool in notes.tools() + saver.tools():
            schema = convert_to_openai_tool(tool)["function"]["parameters"]
            assert listed[tool.name].input_schema == schema
    hints = {name: tool.annotations for name, tool in listed.items()}
    assert [name for name in hints if hints[name].destructive_hint] == ["forget_note"]
    assert [n for n in hints if not hints[n].read_only_hint] == ["remember_note", "forget_note"]


async def test_a_client_cannot_widen_its_scope():
    with Notes(project="blog") as blog:
        other = blog.remember("blog tea")
        private = Notes(blog.store, project="shop", user_id="bo").remember("private tea")
    extra_arguments = {"project": "blog", "user_id": "bo", "all_projects": True}
    async with connect(author=other.author) as client:
        assert (
            await call_tool(client, "search_notes", query="tea", **extra_arguments)
            == "No note matches."
        )
        for note in (other, private):
            assert "no note with that id" in await call_tool(
                client, "forget_note", True, id=note.id
            )
        await call_tool(client, "remember_note", text="shop tea", **extra_arguments)
    with Notes(project="shop") as notes:
        assert [note.text for note in notes.history()] == ["shop tea"]


async def test_only_its_author_can_delete_a_shared_note_and_not_in_read_only_mode():
    async with connect() as ada, connect(author="Bo") as bo, connect(read_only=True) as guest:
        note_id = first_id(await call_tool(ada, "remember_note", text="Use Redis"))
        assert "another author's" in await call_tool(bo, "forget_note", True, id=note_id)
        for tool in ("forget_note", "remember_note"):
            with pytest.raises(MCPError, match="Unknown tool"):
                await guest.call_tool(tool, {"id": note_id, "text": "x"})
        assert await call_tool(ada, "forget_note", id=f"[{note_id}]") == f"Forgot {note_id}."
        assert await call_tool(bo, "get_context") == "There are no notes yet."


async def test_invalid_arguments_return_errors_with_the_reason():
    async with connect() as client:
        assert "text: Field required" in await call_tool(client, "remember_note", True)
        assert "since is 'x'" in await call_tool(client, "search_notes", True, query="a", since="x")
        assert "only a user's" in await call_tool(
            client, "remember_note", True, text="a", pinned=True
        )


async def test_the_user_and_the_history_key_select_the_conversations():
    threads = {"ada-k": ("ada", "k"), "ada-j": ("ada", "j"), "bo-k": ("bo", "k")}
    threads |= {"anon-k": (None, "k"), "anon-j": (None, "j"), "anon-x": (None, None)}
    with HiveSaver() as saver:
        agent = create_agent(ScriptedModel(script=lambda _: "ok"), checkpointer=saver)
        for name, (user, key) in threads.items():
            ids = {"thread_id": name, "user_id": user, "history_key": key}
            agent.invoke({"messages": [f"tea in {name}"]}, {"configurable": ids})

    async def search_threads(user, key):
        async with connect(user, key) as client:
            text = await call_tool(client, "search_conversations", query="tea")
        return {name for name in threads if f"tea in {name}" in text}, text

    assert (await search_threads("ada", None))[0] == {"ada-k", "ada-j"}
    assert (await search_threads(None, "k"))[0] == {"anon-k"}
    found, text = await search_threads("ada", "k")
    assert found == {"ada-k"}
    reference = re.search(r"^\W*\[([^\]]+)\]", text, re.MULTILINE)[1]
    async with connect("ada") as ada, connect("bo") as bo, connect() as anonymous:
        assert "tea in ada-k" in await call_tool(ada, "read_conversation", id=reference)
        await call_tool(bo, "read_conversation", True, id=reference)
        assert await tool_names(anonymous) == NOTE_TOOLS


def test_a_missing_extra_or_an_empty_option_is_refused_with_the_reason(monkeypatch):
    for option in ("--user", "--history-key"):
        assert "is empty" in hivemem("mcp", option, "").stderr
    monkeypatch.setitem(sys.modules, "mcp", None)
    done = hivemem("mcp")
    assert (done.returncode, done.stdout) == (1, "")
    assert 'pip install "langchain-hivemem[mcp]"' in done.stderr


@pytest.mark.parametrize("alternatives", ['["Air: dear"]', "Air: dear", ["Air: dear"]])
async def test_a_list_may_be_sent_as_text_and_a_type_by_another_name(alternatives):
    async with connect() as client:
        arguments = {"text": "Ship by sea", "type": "Choice", "alternatives": alternatives}
        await call_tool(client, "remember_note", **arguments)
        found = await call_tool(client, "search_notes", type="decisions")
    assert "Ship by sea | Rejected: Air: dear\n" in found
