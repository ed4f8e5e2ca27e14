"""Nothing passes between tenants, although their users have the same ids."""

import asyncio
import json
from contextvars import Context
from datetime import timedelta

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver

from langchain_hivemem import Hive, HiveChatMessageHistory, HiveSaver, MessageWindow, Notes
from tests.checkpoints.graphs import chat_graph, on
from tests.support.chats import ask, ask_chain, build_agent, build_chain, config_for, last_prompt
from tests.support.models import ScriptedModel, call
from tests.support.processes import hivemem

CITIES = {"acme": "Porto", "globex.com": "Oslo", None: "Lima"}
QUESTION = "Where do I live?"


def notes_of(hive, tenant, user=None):
    return Notes(hive.store, project="p", author="a", user_id=user, tenant_id=tenant)


def cities_in(value):
    return {city for city in CITIES.values() if city in str(value)}


def run_as(tenant, action, user="1001"):
    config = config_for("running", user, tenant_id=tenant)
    return RunnableLambda(lambda _: action()).invoke(None, config)


@pytest.fixture
def model():
    return ScriptedModel(script=lambda _: "Noted.")


def fill(hive, model):
    """Store each tenant's city in every part, and return the handles of its shared artifacts."""
    agent, handles = build_agent(hive, model), {}
    for tenant, city in CITIES.items():
        ask(agent, f"I moved to {city}.", f"thread of {tenant}", "1001", tenant_id=tenant)
        chain = build_chain(hive, model)
        ask_chain(chain, f"I love {city}.", f"session of {tenant}", "1001", tenant_id=tenant)
        notes_of(hive, tenant, "1001").remember(f"Lives in {city}")
        notes_of(hive, tenant).remember(f"Our office is in {city}", pinned=True)
        hive.task_memory.put(f"A lease in {city}", user_id="1001", tenant_id=tenant)
        handles[tenant] = hive.task_memory.put(f"A map of {city}", tenant_id=tenant)
    return handles


@pytest.fixture
def hive(location, model):
    with Hive(location, project="p", lookback_days=3) as hive:
        hive.handles = fill(hive, model)
        yield hive


def test_a_run_and_a_call_that_names_a_user_see_only_their_tenant(hive, model):
    agent = build_agent(hive, model)
    for tenant, city in CITIES.items():
        who = {"user_id": "1001", "tenant_id": tenant}
        agent.invoke({"messages": [QUESTION]}, config_for(f"new {tenant}", None), context=who)
        assert cities_in(last_prompt(model)) == {city}
        assert f"Our office is in {city}" in last_prompt(model)
        ask(agent, QUESTION, f"anonymous {tenant}", None, tenant_id=tenant)
        assert cities_in(last_prompt(model)) == {city}
        seen = [
            hive.saver.threads(**who),
            hive.saver.search("moved", **who),
            hive.explain(QUESTION, **who),
            hive.as_retriever(**who).invoke(QUESTION),
            [artifact.text for artifact in hive.task_memory.artifacts(**who)],
            run_as(tenant, lambda: [hive.saver.threads(), hive.notes.history()]),
        ]
        assert [cities_in(value) for value in seen] == [{city}] * len(seen)


def test_the_application_reaches_every_tenant_unless_it_names_one(hive):
    assert {thread.tenant_id for thread in hive.saver.threads()} == set(CITIES)
    assert cities_in(hive.saver.search("moved")) == set(CITIES.values())
    assert cities_in(hive.saver.search("moved", tenant_id="acme")) == {"Porto"}
    assert cities_in(hive.saver.threads(tenant_id="acme")) == {"Porto"}
    assert cities_in(hive.notes.history()) == {"Lima"}
    assert hive.expire(timedelta(0)) == {"threads": 3, "histories": 3, "artifacts": 6}


@pytest.mark.parametrize("tenant", ["globex.com", None])
def test_another_tenants_ids_are_refused(hive, model, location, tenant):
    thread, session, who = (
        "thread of acme",
        "session of acme",
        {"user_id": "1001", "tenant_id": tenant},
    )
    plain = chat_graph(HiveSaver(location))
    for action in (
        lambda: ask(build_agent(hive, model), "Hello", thread, "1001", tenant_id=tenant),
        lambda: ask(plain, "Hello", thread, "1001", tenant_id=tenant),
        lambda: ask_chain(build_chain(hive, model), "Hello", session, "1001", tenant_id=tenant),
        lambda: HiveChatMessageHistory(session, location, **who).messages,
        lambda: hive.saver.get(config_for(thread, "1001", tenant_id=tenant)),
        lambda: hive.saver.messages(thread, **who),
        lambda: hive.saver.rename_thread(thread, "Mine", **who),
        lambda: hive.delete_thread(thread, **who),
        lambda: hive.delete_thread(session, **who),
        lambda: run_as(
            tenant, lambda: hive.saver.get(config_for(thread, "1001", tenant_id="acme"))
        ),
        lambda: run_as(tenant, lambda: hive.explain(QUESTION, tenant_id="acme")),
        lambda: run_as(tenant, lambda: hive.delete_user("1001", tenant_id="acme")),
        lambda: run_as(tenant, lambda: hive.task_memory.put("x", tenant_id="acme")),
        lambda: run_as("acme", lambda: hive.delete_tenant("acme"), user=None),
    ):
        with pytest.raises(PermissionError):
            action()
    with pytest.raises(ValueError, match="no artifact"):
        run_as(tenant, lambda: hive.task_memory.load(hive.handles["acme"]))
    assert "Porto" in run_as("acme", lambda: hive.task_memory.load(hive.handles["acme"])).text
    assert "Porto" not in str(run_as(tenant, lambda: hive.store.search((), limit=50)))
    assert "acme" not in str(run_as(tenant, hive.store.list_namespaces))
    assert hive.forget([hive.saver.messages(thread)[0].id], **who) == 0


def test_without_an_owner_check_a_tenant_cannot_open_a_thread_that_has_none(location):
    with HiveSaver(location) as saver:
        graph = chat_graph(saver)
        for user in ("1001", None):
            ask(graph, "I moved to Lima.", f"of {user}", user)
            with pytest.raises(PermissionError, match="give it a tenant"):
                ask(graph, "I moved to Porto.", f"of {user}", "1001", tenant_id="acme")
        graph.update_state(on("group"), {"messages": ["Welcome"]})
        for user in ("1001", "1002"):
            assert ask(graph, "Hello", "group", user, tenant_id="acme").text == "re Hello"
        with pytest.raises(PermissionError):
            ask(graph, "Hello", "group", "1001", tenant_id="globex.com")


def test_a_config_and_a_context_must_name_the_same_tenant(hive, model):
    config = config_for("t", tenant_id="acme")
    with pytest.raises(PermissionError, match="tenant_id 'acme'"):
        build_agent(hive, model).invoke({"messages": ["Hi"]}, config, context={"tenant_id": "b"})


def stored_cities(hive):
    texts = [artifact.text for artifact in hive.task_memory.artifacts()]
    return [
        cities_in(hive.saver.search("moved love")),
        cities_in(texts),
        cities_in(hive.store.search((), limit=50)),
    ]


def test_erasing_a_user_leaves_the_same_id_in_other_tenants(hive):
    counts = {"threads": 1, "histories": 1, "artifacts": 1, "notes": 1, "items": 0}
    assert hive.delete_user("1001") == counts
    assert hive.delete_user("1001", tenant_id="acme") == counts
    assert stored_cities(hive)[0] == {"Oslo"}
    assert [note.text for note in notes_of(hive, "acme", "1001").history()] == [
        "Our office is in Porto"
    ]
    assert len(notes_of(hive, "globex.com", "1001").history()) == 2


def test_erasing_a_tenant_leaves_no_trace_and_stops_its_runs(hive, location):
    @tool
    def erase() -> str:
        """Stands for an administrator who erases the tenant during this run."""
        counts.update(Context().run(hive.delete_tenant, "acme"))
        return "Done."

    counts = {}
    script = [call("erase"), call("remember_note", text="Still in Porto"), "Bye, Porto."]
    ask(build_agent(hive, ScriptedModel(script=script), [erase]), "Hi", "t", None, tenant_id="acme")
    assert counts == {"threads": 2, "histories": 1, "artifacts": 2, "notes": 2, "items": 0}
    assert stored_cities(hive) == [{"Oslo", "Lima"}] * 3
    assert hive.saver.threads(tenant_id="acme") == []
    if not isinstance(location, str):
        assert not any(b"Porto" in file.read_bytes() for file in location.glob("hivemem.db*"))


def test_a_turn_is_learned_and_forgotten_in_its_own_tenant(location, model):
    def learn(prompt):
        [city] = cities_in(prompt[-1].text)
        return call("save_notes", notes=[{"type": "fact", "text": f"The user lives in {city}."}])

    with Hive(location, project="p", llm=ScriptedModel(script=learn)) as hive:
        for tenant, city in CITIES.items():
            message = {"role": "user", "content": f"I moved to {city}.", "id": "1"}
            ask(build_agent(hive, model), message, f"thread of {tenant}", "1001", tenant_id=tenant)
        hive._notes._wait_for_learning()
        for tenant, city in CITIES.items():
            assert cities_in(notes_of(hive, tenant, "1001").history()) == {city}
        assert hive.forget(["1"], user_id="1001", tenant_id="acme") == 1
        own = notes_of(hive, "globex.com", "1001")
        own.forget(own.history()[0].id)
        assert stored_cities(hive) == [{"Lima"}, set(), {"Lima"}]


def test_scores_do_not_depend_on_another_tenants_text(hive, model):
    def scores():
        found = hive.saver.search("moved to Porto", user_id="1001", tenant_id="acme")
        return [hit.score for hit in [*found, *notes_of(hive, "acme", "1001").search("Porto")]]

    before = scores()
    for number in range(5):
        text = f"I moved to Porto {number} times."
        ask(build_agent(hive, model), text, f"more {number}", "1001", tenant_id="globex.com")
        notes_of(hive, "globex.com").remember(text)
    hive.saver.search("Porto")
    assert scores() == before


def test_a_thread_gets_its_tenant_from_its_first_run_an_import_or_an_assignment(location, model):
    source = InMemorySaver()
    ask(chat_graph(source), "Hello", "imported", tenant_id="acme")
    with Hive(location, project="p") as hive:
        agent = build_agent(hive, model)
        hive.saver.import_from(source)
        agent.update_state(config_for("prepared", None), {"messages": ["Welcome"]})
        ask(agent, "Hello", "prepared", tenant_id="acme")
        ask(agent, "Hello", "older")
        with pytest.raises(PermissionError, match="give it a tenant"):
            ask(agent, "Hello", "older", tenant_id="acme")
        hive.saver.assign_thread("older", tenant_id="acme")
        ask(agent, "Hello", "older", tenant_id="acme")
        assert len(hive.saver.threads(user_id="ada", tenant_id="acme")) == 3
        assert hive.saver.search("Hello", user_id="ada", tenant_id="acme", thread_id="older")
        hive.delete_tenant("acme")
        assert hive.saver.import_from(source) == 0


def test_the_command_line_takes_a_tenant(model, tmp_path):
    with Hive(project="p") as hive:
        fill(hive, model)
    who = ("--user", "1001", "--tenant", "acme")
    for command in (["history", "--project", "p"], ["conversations", "moved"], ["threads"]):
        assert cities_in(hivemem(*command, *who).stdout) == {"Porto"}
    exported = hivemem("export", "--all").stdout
    assert {json.loads(line)["tenant_id"] for line in exported.splitlines()} == set(CITIES)
    assert "1 thread" in hivemem("erase", "1001", "--tenant", "globex.com", "-y").stdout
    assert "2 notes" in hivemem("erase-tenant", "acme", "-y").stdout
    assert cities_in(hivemem("threads").stdout) == {"Lima"}
    assert "Imported 3 notes" in hivemem("import", "-", stdin=exported).stdout
    assert cities_in(hivemem("history", "--project", "p", *who).stdout) == {"Porto"}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_graph_that_a_tool_invokes_on_its_own_thread_has_the_runs_user(folder, model, is_async):
    with Hive(folder, project="p", lookback_days=3) as hive:
        inner = build_agent(hive, model)

        def delegate(city: str) -> str:
            """Ask another agent."""
            inner.invoke({"messages": [f"I moved to {city}."]}, on(f"inner {city}"))
            return "Done."

        async def adelegate(city: str) -> str:
            await inner.ainvoke({"messages": [f"I moved to {city}."]}, on(f"inner {city}"))
            return "Done."

        tools = [StructuredTool.from_function(delegate, adelegate)]
        for tenant, city in CITIES.items():
            script = [call("delegate", city=city), "Done."]
            outer = build_agent(hive, ScriptedModel(script=script), tools)
            request = {"messages": ["Go"]}, config_for(f"outer {city}", "1001", tenant_id=tenant)
            asyncio.run(outer.ainvoke(*request)) if is_async else outer.invoke(*request)
            assert cities_in(last_prompt(model)) == {city}
        assert inner.get_state(on("inner Porto")).values
        assert hive.delete_user("1001", tenant_id="acme")["threads"] == 2
        assert cities_in(hive.saver.search("moved")) == {"Oslo", "Lima"}


def test_a_graph_that_a_tool_invokes_for_another_tenant_does_not_get_the_runs_user(hive, model):
    @tool
    def delegate() -> str:
        """Ask a partner's agent."""
        context = {"tenant_id": "globex.com"}
        build_agent(hive, model).invoke({"messages": [QUESTION]}, on("inner"), context=context)
        return "Done."

    outer = build_agent(hive, ScriptedModel(script=[call("delegate"), "Done."]), [delegate])
    ask(outer, "Go", "outer", "1001", tenant_id="acme")
    assert "Our office is in Oslo" in last_prompt(model)
    assert "Lives in" not in last_prompt(model)
    assert len(hive.saver.threads(user_id="1001", tenant_id="globex.com")) == 1


def test_the_user_of_a_notes_object_is_no_default_in_another_tenants_run(hive, model):
    agent = create_agent(model, middleware=[notes_of(hive, "acme", "1001").middleware()])
    ask(agent, QUESTION, "t", None, tenant_id="globex.com")
    assert "Lives in" not in last_prompt(model)
    ask(agent, QUESTION, "t", None, tenant_id="acme")
    assert "Lives in Porto" in last_prompt(model)


@pytest.mark.parametrize("in_session", [False, True])
def test_forgetting_a_note_leaves_other_tenants_quotes_of_the_same_import(in_session):
    def quote(tenant, name):
        name, who = f"{name} {tenant}", {"user_id": "1001", "tenant_id": tenant}
        model = ScriptedModel(script=[call("search_notes", query="refunds"), "Done."])
        ask(build_agent(hive, model), "Look it up.", name, "1001", tenant_id=tenant)
        if in_session:
            hive.history(f"{name}!", **who).add_messages(hive.saver.messages(name))
        return lambda: (
            "signatures"
            in str(
                hive.history(f"{name}!", **who).messages
                if in_session
                else hive.saver.messages(name)
            )
        )

    line = json.dumps({"id": "refunds", "text": "Refunds need two signatures"})
    for tenant in ("acme", "globex"):
        hivemem("import", "-", "--project", "p", "--tenant", tenant, stdin=line)
    with Hive(project="p") as hive:
        in_acme, in_globex = quote("acme", "before"), quote("globex", "before")
        assert in_acme()
        hivemem("forget", "refunds", "--project", "p", "--tenant", "acme")
        assert not in_acme()
        assert in_globex()
        assert quote("globex", "after")()


@pytest.mark.parametrize("tenant", ["globex.com", None])
def test_a_thread_and_a_session_of_two_tenants_cannot_share_an_id(hive, model, tenant):
    agent, chain = build_agent(hive, model), build_chain(hive, model)
    with pytest.raises(PermissionError):
        ask_chain(chain, "Hello", "thread of acme", "1001", tenant_id=tenant)
    with pytest.raises(PermissionError):
        ask(agent, "Hello", "session of acme", "1001", tenant_id=tenant)
    with pytest.raises(PermissionError):
        ask(agent, "Hello", f"session of {tenant}", "1001", tenant_id="acme")
    ask_chain(chain, "Hello", "thread of acme", "1001", tenant_id="acme")
    ask(agent, "Hello", "session of acme", "1001", tenant_id="acme")


def test_a_wrapped_model_keeps_each_tenants_summary_of_a_thread_stored_elsewhere(folder, model):
    llm = ScriptedModel(script=lambda prompt: f"They live in {cities_in(prompt)}.")
    with Hive(folder, project="p", window=MessageWindow(capacity=4, summarizer=llm)) as hive:

        def send(tenant):
            turn = [("user", f"I live in {CITIES[tenant]}."), ("ai", "Noted.")]
            hive.wrap(model).invoke([*turn * 5, "And?"], config_for("1", "1001", tenant_id=tenant))

        send("acme")
        send("globex.com")
        calls = len(llm.prompts)
        send("acme")
        assert cities_in(last_prompt(model)) == {"Porto"}
        assert len(llm.prompts) == calls > 0
