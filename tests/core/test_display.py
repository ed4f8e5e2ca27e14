from langchain_hivemem import HiveSaver, HiveStore, Notes, TaskMemory
from tests.checkpoints.graphs import chat_graph, say


def test_a_listing_is_a_table_in_which_users_text_stays_text():
    saver = HiveSaver(":memory:")
    assert saver.threads()._repr_html_() is None
    say(chat_graph(saver), "1", "<script>alert(1)</script>")
    for shown in (saver.threads(), saver.threads()[0]):
        html = shown._repr_html_()
        assert "&lt;script&gt;alert(1)" in html
        assert "<script" not in html
        assert "user_id" not in html


def test_markup_in_notes_artifacts_and_passages_stays_text():
    markup = "<b>bold</b>"
    notes = Notes(HiveStore(":memory:", index=False), project=markup, author=markup)
    note = notes.remember(markup, type="decision", reason=markup)
    memory = TaskMemory(":memory:", embeddings=False)
    passages = memory.search(memory.put(markup), "bold")
    for shown in (note, notes.search("bold"), notes.stats(), memory.artifacts(), passages):
        assert "&lt;b&gt;bold" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()


def test_a_slice_of_a_listing_is_a_table_too():
    memory = TaskMemory(":memory:")
    older, newer = memory.put("older"), memory.put("newer")
    html = memory.artifacts()[:1]._repr_html_()
    assert newer in html
    assert older not in html


def test_a_long_or_tall_text_is_truncated():
    notes = Notes(HiveStore(":memory:", index=False), project="shop")
    for filler in ("word " * 200, "line\n" * 20):
        html = notes.remember(filler + "the end")._repr_html_()
        assert "…" in html
        assert "the end" not in html
