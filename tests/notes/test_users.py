import numpy as np
import pytest
from langchain_core.runnables import RunnableLambda

from langchain_hivemem import HiveMemError, Notes
from tests.notes.exports import exported
from tests.support.files import contents, files_holding
from tests.support.notes import texts


def as_user(notes, user_id, project="shop"):
    return Notes(notes.store, project=project, user_id=user_id)


def test_a_user_sees_their_own_notes_and_the_shared_ones(location, open_notes):
    shared = open_notes(location)
    shared.remember("shared tea")
    users = ["a@example.com", "a@example%2Ecom", "a@example", "shop"]
    private = {user: as_user(shared, user).remember(f"tea of {user}") for user in users}
    for user in users:
        notes, expected = as_user(shared, user), {"shared tea", f"tea of {user}"}
        for mode in ("hybrid", "keyword", "semantic"):
            assert set(texts(notes.search("tea", mode=mode, all_projects=True))) == expected
        assert set(texts(notes.history())) == expected
        assert notes.context("tea").count("\n- ") == notes.stats().total == 2
        assert [note.user_id for note in private.values() if notes.get(note.id)] == [user]
    assert texts(shared.search("tea", all_projects=True)) == ["shared tea"]
    assert len(shared.store.search(("notes",))) == 1


def test_a_user_can_supersede_and_forget_only_their_own(notes):
    ada, bo = as_user(notes, "ada"), as_user(notes, "bo")
    shared, bos_note = notes.remember("shared"), bo.remember("private")
    for other in (shared, bos_note):
        with pytest.raises(HiveMemError, match="no note of this user's own"):
            ada.remember("newer", supersedes=other.id)
    with pytest.raises(HiveMemError, match="can forget only their own"):
        ada.forget(shared.id)
    assert not ada.forget(bos_note.id)
    assert not notes.forget(bos_note.id)
    assert ada.remember("private").id != bos_note.id
    assert bo.history() == [bos_note, shared]
    assert bo.forget(bos_note.id)


def test_other_users_notes_do_not_affect_a_users_scores(notes):
    ada = as_user(notes, "ada")
    ada.remember_many([{"text": "tea"}, {"text": "merger"}])
    before = ada.search("tea merger")
    as_user(notes, "bo").remember_many({"text": f"merger {n}"} for n in range(20))
    assert ada.search("tea merger") == before


def test_a_note_saved_by_code_in_a_users_run_is_private(notes):
    node = RunnableLambda(notes.remember)
    note = node.invoke("tea", {"configurable": {"user_id": 7, "thread_id": "t1"}})
    assert (note.user_id, note.session) == ("7", "t1")
    assert notes.history() == []


def in_run(action, user_id):
    config = {"configurable": {"thread_id": "t1", "user_id": user_id}}
    return RunnableLambda(lambda _: action()).invoke(None, config)


def test_code_in_a_run_cannot_use_another_users_notes(notes):
    ada = as_user(notes, "ada")
    note = ada.remember("tea")
    for action in [
        ada.history,
        ada.stats,
        ada.context,
        lambda: ada.search("tea"),
        lambda: ada.get(note.id),
        lambda: ada.forget(note.id),
        lambda: ada.remember("coffee"),
        lambda: notes.delete_user("ada"),
    ]:
        with pytest.raises(PermissionError, match="outside the run"):
            in_run(action, "bo")
    assert in_run(ada.history, "ada") == in_run(notes.history, "ada") == [note]


def test_a_run_with_no_user_reaches_only_shared_notes(notes):
    shared, private = notes.remember("shared"), as_user(notes, "ada").remember("private")
    assert in_run(notes.history, None) == [shared]
    assert in_run(notes.stats, None).private_left_out == 0
    assert not in_run(lambda: notes.forget(private.id), None)
    with pytest.raises(PermissionError, match="only its own user"):
        in_run(lambda: notes.delete_user("ada"), None)


def test_delete_user_reaches_all_their_projects_and_nothing_else(location, open_notes):
    shared = open_notes(location)
    shared.remember("shared tea")
    old = as_user(shared, "ada").remember("old tea")
    as_user(shared, "ada").remember("new tea", supersedes=old.id)
    as_user(shared, "ada", "blog").remember("more tea")
    as_user(shared, "ada2").remember("kept tea")
    as_user(shared, "ada").search("tea")
    assert len(exported(shared, "ada", "notes")) == 3
    assert (shared.delete_user("ada"), shared.delete_user("ada")) == (3, 0)
    assert texts(as_user(shared, "ada").search("tea", all_projects=True)) == ["shared tea"]
    assert len(as_user(shared, "ada2").search("anything", mode="semantic")) == 2


def test_an_erased_users_text_id_and_vectors_are_in_no_file(
    folder, open_notes, words, small_shards
):
    shared = open_notes(folder)
    user = as_user(shared, "quentin@example")
    for n in range(30):
        shared.remember(f"shared note {n} " * 20)
        last = user.remember(f"the xylophonist said {n} " * 20)
    user.search("xylophonist")
    vector = np.array(words.embed_query(last.text), "<f4")
    vector = (vector / np.linalg.norm(vector[None], axis=1)).tobytes()

    def files_with_the_vector():
        return {name.split("/")[0] for name, data in contents(folder).items() if vector in data}

    assert "chroma" in files_with_the_vector()
    shared.delete_user("quentin@example")
    assert files_with_the_vector() == set()
    assert files_holding(folder, "xylophon") == files_holding(folder, "quentin") == []


def test_another_machines_index_drops_an_erased_user_at_its_next_search(
    postgres_url, open_notes, tmp_path, monkeypatch, small_shards
):
    monkeypatch.setenv("HOME", str(tmp_path / "other"))
    other = open_notes(postgres_url)
    other.remember("shared tea")
    as_user(other, "ada").remember("private tea")
    as_user(other, "ada").search("tea")
    before = list(tmp_path.glob("other/.hivemem/chroma/*/*/chroma.sqlite3"))
    monkeypatch.setenv("HOME", str(tmp_path / "own"))
    open_notes(postgres_url).delete_user("ada")
    assert texts(other.search("anything")) == ["shared tea"]
    assert sorted(file.exists() for file in before) == [False, True]


def test_private_and_shared_notes_each_get_a_share_of_the_context(notes, clock):
    ada = as_user(notes, "ada")
    ada.remember("needs answers without tables")
    clock.advance(days=1)
    notes.remember_many({"text": f"Delivery of parcel class {n} takes a day"} for n in range(40))
    assert "without tables" in ada.context("When is my delivery?")
    ada.remember_many({"text": f"Owns a stamp of the rare series {n}"} for n in range(200))
    context = ada.context("When is my delivery?")
    assert abs(context.count("stamp") - context.count("parcel")) <= 2
    assert "without tables" in ada.context("Delivery of a parcel class takes a day? answers")


def test_the_application_is_told_how_many_private_notes_exist_and_a_user_is_not(notes):
    for user, project in [("ada", "shop"), ("bo", "shop"), ("bo", "blog")]:
        as_user(notes, user, project).remember("tea")
    assert (notes.stats().private_left_out, notes.history()) == (2, [])
    assert "2 private notes" in notes.history()._repr_html_() + notes.stats()._repr_html_()
    assert "private" not in as_user(notes, "ada").stats()._repr_html_()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_users_export_has_everything_that_erasing_deletes(notes):
    note = as_user(notes, "ada", "blog").remember("tea", type="fact", pinned=True)
    as_user(notes, "bo").remember("coffee")
    notes.store.put(("user_notes", "ada", "other", "data"), "key", {"cups": 3})
    first, second = exported(notes, "ada", "notes")
    assert (first["id"], first["pinned"], second["value"]) == (note.id, True, {"cups": 3})
    assert notes.delete_user("ada") == 2
