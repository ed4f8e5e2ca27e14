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


def test_the_same_holds_in_an_encrypted_location(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HIVEMEM_ENCRYPTION_KEY", "k" * 43)
    assert isolation.check(folder, tmp_path, seed=4, steps=30, lookback_days=7) > 100


def where_without_tenant(scope, *, shared=False):
    return ("TRUE", []) if scope.is_unrestricted else ("user_id = ?", [scope.user_id or ""])


@pytest.mark.parametrize(
    ("target", "replacement", "lookback_days"),
    [
        ("core.scope.Scope.where", lambda *_, **__: ("TRUE", []), None),
        ("core.scope.Scope.where", where_without_tenant, None),
        ("hive.Hive.delete_tenant", lambda *_: None, None),
        ("checkpoints.dataset.may_open", lambda *_: True, None),
        ("core.scope.Scope.as_visitor", lambda scope, _: scope, None),
        ("conversations.copies.mark_copies_of", lambda *_: None, 7),
        ("conversations.copies.remove_forgotten", lambda *_: None, 7),
        ("conversations.threads.queries.delete_queued_messages", lambda *_: None, None),
        ("task_memory.queries.ArtifactDataset.where", lambda *_: ("FALSE", []), None),
        ("forgetting.Forgetter.forget_running_turn", lambda *_: None, None),
        ("history.sessions.StoredSession._check_access", lambda *_: None, None),
        ("history.sessions.StoredSession.clear", lambda *_: None, None),
        ("checkpoints.dataset.check_owned", lambda *_: None, None),
        ("transfer.rows.RecordTables.was_deleted", lambda *_: False, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_check_fails_without_a_rule_or_a_deletion_step(
    folder, tmp_path, monkeypatch, target, replacement, lookback_days
):
    monkeypatch.setattr(f"langchain_hivemem.{target}", replacement)
    with pytest.raises(isolation.Leak):
        isolation.check(
            folder,
            tmp_path,
            seed=3,
            steps=150,
            lookback_days=lookback_days,
            second_app=isolation.App,
        )
