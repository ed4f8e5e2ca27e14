from langchain_hivemem import Notes
from langchain_hivemem.notes.projects import rename_notes
from langchain_hivemem.store import importing


def test_renaming_does_not_bring_back_a_user_who_is_erased_meanwhile(store, monkeypatch):
    ada = Notes(store, project="shop", user_id="ada")
    ada.remember("Likes tea")
    read_items = importing.read_items

    def read_then_erase(*arguments):
        items = list(read_items(*arguments))
        assert ada.delete_user("ada") == 1
        return items

    monkeypatch.setattr(importing, "read_items", read_then_erase)
    rename_notes(store._catalog, "shop", "market")
    assert Notes(store, project="market", user_id="ada").history() == []
