import asyncio
import random
from datetime import date, timedelta

import pytest
from langchain_core.messages import (
    AIMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)

from langchain_hivemem import HiveSaver
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.recall import loading
from langchain_hivemem.recall.passages import split_message
from langchain_hivemem.recall.records import StoredMessage, ThreadFilter
from tests.checkpoints.graphs import chat_graph, on, say
from tests.recall.chats import index_rows, texts, write


def test_a_result_is_a_message_with_its_thread_and_time(location, open_saver, channel, clock):
    saver, start_time = open_saver(location), clock.now
    write(saver, "shop", "My order number is 4417", "Noted", channel=channel)
    clock.advance(days=40)
    write(saver, "trip", "Book a hotel in Porto", "Done", channel=channel)
    best, *rest = saver.search("order number")
    assert (best.message.type, best.message.text) == ("human", "My order number is 4417")
    assert (best.thread_id, best.at) == ("shop", start_time)
    assert all(1 >= best.score > other.score > 0 for other in rest)
    write(saver, "shop", "The parcel came wet", channel=channel)
    assert texts(asyncio.run(saver.asearch("parcel", limit=1))) == ["The parcel came wet"]


def test_a_message_with_no_word_in_common_is_found_by_meaning(folder):
    with HiveSaver(folder) as saver:
        write(saver, "a", "The invoice is overdue")
        write(saver, "b", "Our puppy chews every shoe")
        assert texts(saver.search("dog", limit=1)) == ["Our puppy chews every shoe"]


def test_search_is_by_keyword_without_an_embedding_model(folder, monkeypatch, caplog):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    with HiveSaver(folder) as saver:
        write(saver, "a", "The invoices are overdue")
        assert texts(saver.search("invoice")) == ["The invoices are overdue"]
        assert saver.search("dog") == []
    assert (index_rows(folder)["vectors"], caplog.messages) == (0, [])


def test_keywords_work_while_embedding_fails_and_vectors_are_made_later(
    folder, open_saver, words, caplog
):
    saver, words.down = open_saver(folder), True
    write(saver, "a", "green tea")
    assert texts(saver.search("tea")) == ["green tea"]
    assert "the embedding service is down" in caplog.text
    words.down = False
    saver.search("tea")
    assert words.documents == ["green tea"]


def test_a_saver_that_is_never_searched_indexes_nothing(folder, open_saver):
    write(open_saver(folder), "a", "green tea")
    assert set(index_rows(folder).values()) == {0}


def test_only_the_text_of_human_ai_and_tool_messages_is_found(folder, open_saver):
    call = {"name": "look", "args": {"for": "zebra"}, "id": "1"}
    content = [{"type": "reasoning", "reasoning": "zebra"}, {"type": "text", "text": "Let me see"}]
    write(
        saver := open_saver(folder),
        "a",
        SystemMessage("zebra rules"),
        HumanMessage("zebra summary", additional_kwargs={"lc_source": "summarization"}),
        HumanMessage([{"type": "text", "text": "a zebra \0"}]),
        AIMessage(content, tool_calls=[call]),
        ToolMessage("zebra data", tool_call_id="1"),
        ChatMessage("no zebra", role="critic"),
    )
    found = set(texts(saver.search("zebra")))
    assert found == {"a zebra \0", "Let me see", "zebra data", "no zebra"}


def test_replays_and_copies_are_found_once(folder, open_saver, channel, clock):
    saver = open_saver(folder, lookback_days=2, history_key="news")
    graph = chat_graph(saver, channel)
    for thread_id, text in [("one", "zebra"), ("two", "lion"), ("two", "hyena")]:
        say(graph, text, thread_id)
        clock.advance(days=1)
    saver.copy_thread("one", "copy")
    clock.advance(days=5)
    assert say(graph, "gnu", "two") == ["gnu", "re gnu"]
    results = [
        (result.message.text, result.thread_id) for result in saver.search("zebra lion", limit=99)
    ]
    assert sorted(pair for pair in results if pair[0] in ("zebra", "lion")) == [
        ("lion", "two"),
        ("zebra", "one"),
    ]


def test_a_repeated_text_is_found_each_time(folder, open_saver):
    saver = open_saver(folder)
    for thread_id in "aab":
        write(saver, thread_id, "zebra", channel="operator.add" if thread_id == "a" else "delta")
    assert texts(saver.search("zebra")) == ["zebra"] * 3


def test_filters_limit_the_results_and_none_matches_anything(location, open_saver, clock):
    saver = open_saver(location)
    write(saver, "a", "tea a", user_id="ada", history_key="shop")
    clock.advance(days=1)
    write(saver, "b", "tea b", user_id="ada")
    clock.advance(days=1)
    write(saver, "c", "tea c", history_key="shop")
    write(saver, "d", "tea d", user_id="ada", temporary=True)

    def threads(**filters):
        return "".join(sorted(result.thread_id for result in saver.search("tea", **filters)))

    assert [threads(), threads(user_id="ada"), threads(history_key="shop")] == ["abc", "ab", "ac"]
    assert [threads(thread_id="b"), threads(thread_id="d"), threads(limit=0)] == ["b", "", ""]
    assert [threads(since="36h"), threads(until=timedelta(hours=36))] == ["bc", "a"]
    assert threads(since=date(2026, 3, 3), until="2026-03-03") == "b"
    assert threads(since="0001-01-01", until="9999-12-31") == "abc"


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"query": " "}, "query must be text"),
        ({"query": None}, "query must be text"),
        ({"query": "x", "until": "soon"}, "until is 'soon'"),
        ({"query": "x", "since": "1d", "until": "2d"}, "swap them"),
        ({"query": "x", "limit": -1}, "limit must be"),
    ],
)
def test_an_error_names_the_bad_argument(open_saver, arguments, problem):
    with pytest.raises(ValueError, match=problem):
        open_saver(":memory:").search(**arguments)


@pytest.mark.parametrize(
    ("query", "thread_id"),
    [
        ("what did I tell you last month?", "february"),
        ("lunch yesterday", "yesterday"),
        ("lunch on 15 January 2026", "january"),
        ("lunch in January", "january"),
    ],
)
def test_a_date_in_the_query_ranks_messages_of_that_date_first(open_saver, clock, query, thread_id):
    saver, today = open_saver(":memory:"), clock.now.replace(day=20)
    for name, days in [("january", 64), ("february", 30), ("yesterday", 1), ("today", 0)]:
        clock.now = today - timedelta(days)
        write(saver, name, "I had soup for lunch")
    assert saver.search(query)[0].thread_id == thread_id


def test_a_speaker_is_found_by_name_or_as_i_or_you(open_saver):
    saver = open_saver(":memory:")
    write(saver, "a", HumanMessage("Porto is best", name="Ann Lee"))
    write(saver, "b", AIMessage("Lisbon is best", name="Ray"))
    for query, thread_id in [
        ("what does Ann think is best?", "a"),
        ("what does Ray think is best?", "b"),
        ("what did I say is best?", "a"),
        ("what did you say is best?", "b"),
    ]:
        assert saver.search(query)[0].thread_id == thread_id


def test_a_fact_deep_in_a_long_message_is_found(open_saver):
    saver, filler = open_saver(":memory:"), "Check the logs and then restart the service. " * 200
    write(saver, "a", "Help", f"{filler}The vault code is <b>7731</b>. {filler}", "Which code?")
    results = saver.search("vault code")
    assert "The vault code is <b>7731</b>." in results[0].passage
    assert len(results[0].passage) < 700 < len(results[0].message.text)
    assert len({result.message.id for result in results}) == len(results)
    assert "&lt;b&gt;7731" in results._repr_html_()


@pytest.mark.parametrize("text", ["word " * 500, "x" * 2000, "猫" * 1500, "One. Two!\n" * 300])
def test_passages_cover_a_text_with_no_gap(text):
    reached = 0
    for passage in split_message(StoredMessage(AIMessage(text), number=1, time=0)):
        assert passage.start <= reached < passage.stop <= passage.start + 600
        reached = passage.stop
    assert reached == len(text)


def test_only_new_messages_are_embedded(folder, open_saver, words, channel):
    for text in ("green tea", "black coffee"):
        write(saver := open_saver(folder), "a", text, channel=channel)
        saver.search("tea")
    assert words.documents == ["green tea", "black coffee"]


def test_a_saver_with_a_warm_cache_ranks_like_a_new_saver(folder, open_saver):
    saver, rng = open_saver(folder), random.Random(0)
    for step in range(15):
        edits = [
            HumanMessage(" ".join(rng.choices(["tea", "milk", "cake", "jam"], k=3)), id=str(n))
            for n in rng.sample(range(20), 3)
        ]
        write(saver, "a", *edits)
        if step % 3 == 0:
            write(saver, "a", RemoveMessage(rng.choice(saver.messages("a")).id))
        assert saver.search("tea jam", limit=30) == open_saver(folder).search("tea jam", limit=30)


def test_other_forms_of_a_word_are_found(open_saver):
    write(saver := open_saver(":memory:", None), "a", "Die Rechnungen sind offen")
    write(saver, "b", "猫的名字叫小白")
    assert [saver.search(query)[0].thread_id for query in ("Rechnung", "我的猫叫什么")] == [
        "a",
        "b",
    ]


def test_a_saver_with_another_messages_key_leaves_the_index_alone(folder, open_saver):
    write(saver := open_saver(folder), "a", "green tea")
    other = open_saver(folder, messages_key="chat")
    assert other.search("tea") == []
    assert texts(saver.search("tea")) == texts(other.search("tea")) == ["green tea"]


def test_messages_in_the_prompt_and_their_originals_are_left_out(folder, open_saver):
    saver = open_saver(folder, lookback_days=2, history_key="news")
    say(graph := chat_graph(saver), "zebra", "one")
    say(graph, "zebra again", "two")
    *prompt, last = graph.get_state(on("two")).values["messages"]
    everything = ThreadFilter(Selection(Scope()))
    recalled = saver._source.search.recall(everything, "zebra", "", prompt, max_tokens=500)
    assert [hit.message.id for hit in recalled.hits] == [last.id]


def test_a_search_of_many_passages_makes_a_shortlist_without_chroma(
    location, open_saver, monkeypatch, clock
):
    monkeypatch.setattr(loading, "MAX_SCORED", 5)
    opened_indexes = []
    monkeypatch.setattr(
        "langchain_hivemem.search.semantic.chroma_index_for",
        lambda *args: opened_indexes.append(args),
    )
    saver = open_saver(location)
    for number in range(4):
        write(saver, f"t{number}", *(f"note{number}x{n} topic{n}" for n in range(5)))
        clock.advance(days=1)
    assert texts(saver.search("note2x3 topic3", limit=1)) == ["note2x3 topic3"]
    assert texts(saver.search("topic3", until="2026-03-02", limit=1)) == ["note0x3 topic3"]
    assert texts(saver.search("topic3 two days ago", limit=1)) == ["note2x3 topic3"]
    assert index_rows(location)["vectors"] == 20

    saver.delete_thread("t2")
    assert index_rows(location)["vectors"] == 15
    saver.delete_user("anyone")
    assert texts(saver.search("note1x3", limit=1)) == ["note1x3 topic3"]
    assert opened_indexes == []
