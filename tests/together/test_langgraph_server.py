"""A `Hive` under a real `langgraph dev`, with users from the server's authentication."""

import json
import os
import subprocess
import sys
import time
from uuid import uuid4

import httpx
import pytest
from langchain_core.messages import HumanMessage
from langgraph_sdk import get_sync_client

from langchain_hivemem import Hive, HiveSaver, HiveStore
from tests.checkpoints.graphs import chat_graph, on
from tests.support.processes import ROOT
from tests.support.servers import free_port
from tests.test_docs import blocks

APP = """
from langchain.agents import create_agent
from langgraph_sdk import Auth

from langchain_hivemem import Hive
from tests.checkpoints.graphs import chat_graph
from tests.support.models import ScriptedModel, call


def reply(prompt):
    if prompt[-1].type == "human" and prompt[-1].text.endswith("note it"):
        return call("remember_note", text="Takes tea black", type="fact")
    return "Takes tea black" if any("tea black" in m.text for m in prompt) else "ok"


hive = Hive("memory", project="support", lookback_days=7, require_user=True)
saver, store = hive.saver, hive.store
agent = create_agent(ScriptedModel(script=reply), middleware=hive.middleware())
delta = chat_graph(None, "delta")
auth = Auth()


@auth.authenticate
async def authenticate(authorization: str):
    return {"identity": authorization}


@auth.on.threads
async def own_threads(ctx, value):
    value.setdefault("metadata", {})["owner"] = ctx.user.identity
    return {"owner": ctx.user.identity}


@auth.on.threads.create_run
async def own_runs(ctx, value):
    run = value["kwargs"]
    run["config"]["configurable"]["user_id"] = run["context"]["user_id"] = ctx.user.identity
    return await own_threads(ctx, value)


@auth.on.store
async def own_items(ctx, value):
    value["namespace"] = ("clients", ctx.user.identity, *(value.get("namespace") or ()))
"""
CONFIG = {
    "dependencies": ["."],
    "graphs": {"agent": "./app.py:agent", "delta": "./app.py:delta"},
    "checkpointer": {"path": "./app.py:saver"},
    "store": {"path": "./app.py:store"},
    "auth": {"path": "./app.py:auth"},
}
OFFLINE = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "HIVEMEM_EMBEDDING_PROVIDER": "none",
}


class Client:
    def __init__(self, url):
        self.url, self.user = url, str(uuid4())

    def __call__(self, method, path, **body):
        headers = {"Authorization": self.user}
        response = httpx.request(
            method, self.url + path, json=body or None, headers=headers, timeout=60, trust_env=False
        )
        assert response.is_success, response.text
        return response.json() if response.content else None

    def new_thread(self, **body):
        return self("POST", "/threads", metadata={}, **body)["thread_id"]

    def say(self, thread, text, graph="agent", **body):
        update = {"messages": [{"role": "user", "content": text}]}
        path = f"/threads/{thread}/runs/wait"
        return contents(self("POST", path, assistant_id=graph, input=update, **body))

    def shown(self, thread):
        return contents(self("GET", f"/threads/{thread}/state")["values"])


def contents(state):
    assert "__error__" not in state, state
    return [message["content"] for message in state.get("messages", [])]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "app.py").write_text(APP)
    (folder / "langgraph.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture(scope="module")
def url(project):
    port, log = free_port(), project / "log"
    command = [sys.executable, "-m", "langgraph_cli", "dev", "--no-browser", "--no-reload"]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=project,
            env=os.environ | OFFLINE | {"PYTHONPATH": str(ROOT)},
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 180
        while not is_up(url := f"http://127.0.0.1:{port}"):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield url
    finally:
        server.kill()
        server.wait()


def is_up(url):
    try:
        return httpx.get(f"{url}/ok", trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def saver(project, url):
    with HiveSaver(project / "memory") as saver:
        yield saver


def test_each_user_has_their_own_replay_and_notes(url, saver):
    ada, bob = Client(url), Client(url)
    first = ada.say(ada.new_thread(), "note it")
    assert ada.say(ada.new_thread(), "hello") == [*first, "hello", "Takes tea black"]
    assert bob.say(bob.new_thread(), "hello", context={"user_id": ada.user}) == ["hello", "ok"]
    assert [len(saver.threads(user_id=client.user)) for client in (ada, bob)] == [2, 1]


@pytest.mark.parametrize("graph", ["agent", "delta"])
def test_state_history_update_copy_and_delete(url, saver, graph):
    ada = Client(url)
    ada.say(ada.new_thread(), "1", graph)
    state = ada.say(thread := ada.new_thread(), "2", graph)
    assert (ada.shown(thread), state[::2]) == (state, ["1", "2"])
    assert contents(ada("POST", f"/threads/{thread}/history", limit=9)[0]["values"]) == state
    added = {"messages": [{"role": "assistant", "content": "added"}]}
    ada("POST", f"/threads/{thread}/state", values=added, as_node="model")
    copy = ada("POST", f"/threads/{thread}/copy")["thread_id"]
    ada("DELETE", f"/threads/{thread}")
    assert saver.messages(thread) == []
    assert ada.say(copy, "3", graph)[:-1] == [*state, "added", "3"]


def test_a_pruned_thread_from_outside_the_server_continues_in_it(url, saver):
    ada, thread = Client(url), str(uuid4())
    update = {"messages": [HumanMessage("1")]}
    chat_graph(saver, "delta").invoke(update, on(thread, user_id=ada.user))
    saver.prune([thread])
    assert ada.say(ada.new_thread(thread_id=thread), "2", "delta") == ["1", "re 1", "2", "re 2"]


def test_the_servers_store_is_the_hives(url, project):
    ada = Client(url)
    ada("PUT", "/store/items", namespace=["birds"], key="k", value={"text": "a red kite"})
    found = ada("POST", "/store/items/search", namespace_prefix=["birds"], query="kites")
    assert [(item["key"], item["score"] > 0) for item in found["items"]] == [("k", True)]
    with HiveStore(project / "memory", index=None) as store:
        assert store.get(("clients", ada.user, "birds"), "k").value == {"text": "a red kite"}


def test_a_client_reaches_neither_the_threads_nor_the_notes_of_another(url):
    ada, bob = Client(url), Client(url)
    thread = ada.new_thread()
    assert ada.say(thread, "note it")[-2].startswith("Remembered")
    assert bob("POST", "/store/items/search", namespace_prefix=[])["items"] == []
    assert bob("POST", "/store/namespaces", limit=9)["namespaces"] == []
    with pytest.raises(AssertionError, match="not found"):
        bob.shown(thread)


def test_the_docs_recipe_erases_a_user_from_the_server_too(url, project):
    [recipe] = [b for b in blocks(ROOT / "docs" / "using-it-with.md", "python") if "def erase" in b]
    ada, bob = Client(url), Client(url)
    threads = [ada.new_thread() for _ in range(12)]  # A search returns ten by default.
    ada.say(threads[0], "note it")
    bob.say(bob.new_thread(), "hello")
    client = get_sync_client(url=url, headers={"Authorization": ada.user}, api_key=None)
    with Hive(project / "memory", project="support") as hive:
        exec(recipe, namespace := {"hive": hive})
        assert "note it" in str(client.runs.list(threads[0]))

        namespace["erase_user"](client, ada.user)

        assert client.threads.search() == []
        with pytest.raises(httpx.HTTPStatusError, match="not found"):
            client.runs.list(threads[0])
        assert not any(hive.delete_user(ada.user).values())
    assert len(bob("POST", "/threads/search", limit=9)) == 1
