from langchain_hivemem import HiveSaver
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
