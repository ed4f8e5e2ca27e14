"""The access rule. `tests/together/test_access.py` checks that every part applies it."""

import itertools
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.graph import MessagesState, StateGraph

from langchain_hivemem import HiveMemError
from langchain_hivemem.core.scope import NO_TENANT, NO_USER, Scope, Selection

OWNERS = ["u1", "u2", None]
NO_TENANTS = [(user, None) for user in OWNERS]


def owners_where(condition, owners=NO_TENANTS):
    sql, parameters = condition
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE records (user_id, tenant_id)")
        rows = [(user or NO_USER, tenant or NO_TENANT) for user, tenant in owners]
        connection.executemany("INSERT INTO records VALUES (?, ?)", rows)
        rows = connection.execute(f"SELECT user_id FROM records WHERE {sql}", parameters)
        return [owner or None for (owner,) in rows]


def owners_allowed(scope, owners=NO_TENANTS, **options):
    return [user for user, tenant in owners if scope.allows(Scope(user, tenant), **options)]


def scope_in_a_graph(config=None, context=None):
    scopes = []
    builder = StateGraph(MessagesState).add_node("node", lambda _: scopes.append(Scope.current()))
    builder.set_entry_point("node").compile().invoke({"messages": []}, config, context=context)
    return scopes[0]


def test_the_rule():
    assert owners_allowed(Scope()) == OWNERS
    assert owners_allowed(Scope(), strict=True) == [None]
    assert owners_allowed(Scope(in_run=True)) == [None]
    assert owners_allowed(Scope("u1")) == ["u1"]
    assert owners_allowed(Scope("u1"), shared=True) == ["u1", None]


def test_the_sql_form_of_the_rule_agrees_with_the_python_form():
    owners = list(itertools.product(OWNERS, ["acme", None]))
    for caller, owner, in_run, shared in itertools.product(owners, owners, *[[False, True]] * 2):
        scope = Scope(*caller, in_run=in_run)
        allowed = owners_allowed(scope, [owner], shared=shared)
        assert owners_where(scope.where(shared=shared), [owner]) == allowed


def test_a_selection_cannot_reach_past_its_scope():
    conditions = {"user_id": "user_id = ?"}
    assert owners_where(Selection(Scope(), user_id="u2").where(conditions)) == ["u2"]
    assert owners_where(Selection(Scope("u1"), user_id="u2").where(conditions)) == []


def test_a_filter_that_a_table_does_not_have_matches_nothing():
    assert owners_where(Selection(Scope(), history_key="news").where({})) == []


def test_a_runs_user_comes_from_its_config_or_its_context():
    assert scope_in_a_graph({"configurable": {"user_id": 7}}).user_id == "7"
    assert scope_in_a_graph(context={"user_id": "u1"}).user_id == "u1"
    assert scope_in_a_graph(context=SimpleNamespace(user_id="")).user_id is None
    with pytest.raises(HiveMemError, match="'u1', and its context has 'u2'"):
        scope_in_a_graph({"configurable": {"user_id": "u1"}}, {"user_id": "u2"})


def test_only_a_call_outside_a_run_with_no_user_is_unrestricted():
    chain = RunnableLambda(lambda _: Scope.current())
    assert Scope.current().is_unrestricted
    assert not scope_in_a_graph().is_unrestricted
    assert not chain.invoke(None, {"configurable": {"thread_id": "t"}}).is_unrestricted
    assert not chain.invoke(None, {"configurable": {"user_id": "u1"}}).is_unrestricted
