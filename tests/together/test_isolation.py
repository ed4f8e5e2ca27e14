"""The three guarantees, under random sequences of steps. `isolation` has the model."""

import pytest

from tests.together import isolation


@pytest.fixture(autouse=True)
def keyword_search_only(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")


@pytest.mark.parametrize("lookback_days", [None, 7])
def test_no_marker_appears_where_it_does_not_belong(location, tmp_path, lookback_days):
    seed = 1 + isinstance(location, str)
    checked = isolation.check(location, tmp_path, seed=seed, steps=30, lookback_days=lookback_days)
    assert checked > 100


def test_the_same_holds_in_an_encrypted_location(folder, tmp_path):
    assert isolation.check(folder, tmp_path, seed=4, steps=30, lookback_days=7, key=bytes(32)) > 100


def where_without_tenant(scope, *, shared=False):
    return ("TRUE", []) if scope.is_unrestricted else ("user_id = ?", [scope.user_id or ""])


def returning(value):
    return lambda *_, **__: value


ADA, BOB, ADA_OF_ACME, *_ = isolation.USERS
# What to remove, what takes its place, and the callers and the steps that soon show the leak.
FAULTS = [
    ("core.scope.Scope.where", returning(("TRUE", [])), [ADA, BOB], "say"),
    ("core.scope.Scope.where", where_without_tenant, [ADA, ADA_OF_ACME], "say"),
    ("core.scope.Scope.as_visitor", lambda scope, _: scope, [None], "fetch"),
    ("checkpoints.dataset.may_open", returning(True), [ADA, BOB], "say intrude"),
    ("checkpoints.dataset.check_owned", returning(None), [ADA, BOB], "say intrude"),
    (
        "history.sessions.StoredSession._check_access",
        returning(None),
        [ADA, BOB],
        "say_in_session intrude",
    ),
    (
        "history.sessions.StoredSession.clear",
        returning(None),
        [ADA],
        "say_in_session clear_session",
    ),
    ("hive.Hive.delete_tenant", returning(None), [ADA_OF_ACME], "share_note erase_tenant"),
    ("conversations.copies.mark_copies_of", returning(None), [ADA], "say search delete_thread"),
    ("conversations.copies.remove_forgotten", returning(None), [ADA], "say search forget"),
    (
        "conversations.threads.queries.delete_queued_messages",
        returning(None),
        [ADA],
        "say delete_thread",
    ),
    (
        "task_memory.queries.ArtifactDataset.where",
        returning(("FALSE", [])),
        [ADA],
        "fetch delete_thread",
    ),
    ("forgetting.Forgetter.forget_running_turn", returning(None), [ADA], "remember forget_note"),
    ("transfer.rows.RecordTables.was_deleted", returning(False), [ADA, None], "import erase"),
]


@pytest.mark.parametrize(
    ("target", "replacement", "callers", "steps"), FAULTS, ids=[fault[0] for fault in FAULTS]
)
def test_the_check_fails_without_a_rule_or_a_deletion_step(
    folder, tmp_path, monkeypatch, target, replacement, callers, steps
):
    monkeypatch.setattr(f"langchain_hivemem.{target}", replacement)
    with pytest.raises(isolation.Leak):
        isolation.check(
            folder,
            tmp_path,
            seed=3,
            steps=40,
            lookback_days=7 if ".copies." in target else None,
            second_app=isolation.App,
            callers=callers,
            only=steps.split(),
        )
