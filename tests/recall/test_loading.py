"""The index in memory follows every change, and a turn reads only what has changed."""

import random

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage

from langchain_hivemem import HiveChatMessageHistory
from langchain_hivemem.database import Transaction
from langchain_hivemem.recall import loading
from tests.recall.chats import texts, write

WORDS = [f"{first}{second}o" for first in "bdgk" for second in "alur"]


@pytest.mark.parametrize("max_scored", [loading.MAX_SCORED, 20], ids=["whole", "shortlisted"])
def test_a_search_after_many_changes_equals_a_new_savers(
    folder, open_saver, monkeypatch, max_scored
):
    monkeypatch.setattr(loading, "MAX_SCORED", max_scored)
    monkeypatch.setattr(loading, "_ROWS_PER_TABLE", 24)
    monkeypatch.setattr(loading, "_MAX_SMALL_TABLES", 1)
    reader, writer, rng = open_saver(folder), open_saver(folder), random.Random(0)

    def sentence():
        return f"I like {' '.join(rng.choices(WORDS, k=3))}."

    def results(saver, query):
        return {
            (found.message.id, round(found.score, 4)) for found in saver.search(query, limit=999)
        }

    for step in range(40):
        thread = f"t{rng.randrange(6)}"
        ids = [message.id for message in writer.messages(thread)]
        action = rng.choice(["add", "add", "add", "edit", "remove", "delete"]) if ids else "add"
        if action == "add":
            write(writer, thread, f"{sentence()} {sentence()}", sentence())
        elif action == "edit":
            write(writer, thread, HumanMessage(sentence(), id=rng.choice(ids)))
        elif action == "remove":
            write(writer, thread, RemoveMessage(rng.choice(ids)))
        else:
            writer.delete_thread(thread)
        query = " ".join(rng.choices(WORDS, k=2))
        assert results(reader, query) == results(open_saver(folder), query), step


def test_a_search_runs_the_same_statements_however_many_threads_there_are(
    location, open_saver, monkeypatch
):
    saver, statements, run_query = open_saver(location), [], Transaction.all

    def record(tx, sql, *parameters):
        statements.append(sql)
        return run_query(tx, sql, *parameters)

    monkeypatch.setattr(Transaction, "all", record)
    counts = []
    for user, threads in [("few", 2), ("many", 20)]:
        for number in range(threads):
            write(saver, f"{user} {number}", f"Topic {number}", user_id=user)
            with HiveChatMessageHistory(f"{user} s{number}", location, user_id=user) as history:
                history.add_user_message("Hello")
        saver.search("Topic", user_id=user)
        write(saver, f"{user} 0", "Zebra", user_id=user)
        statements.clear()
        assert texts(saver.search("Zebra", user_id=user, limit=1)) == ["Zebra"]
        counts.append(len(statements))
    assert counts[0] == counts[1] > 0


def test_a_shortlist_has_the_best_match_by_meaning_alone(folder, open_saver, monkeypatch):
    class Axes:
        """Gives the query and its answer one direction, and every other text a random one."""

        model = "axes"

        def embed_query(self, text):
            rng = random.Random("answer" if text in ("Where?", "Porto") else text)
            return [rng.gauss(0, 1) for _ in range(100)]

        def embed_documents(self, documents):
            return list(map(self.embed_query, documents))

    monkeypatch.setattr(loading, "MAX_SCORED", 100)
    saver = open_saver(folder, embeddings=Axes())
    write(saver, "old", "Porto")
    write(saver, "new", *(f"Line {number}" for number in range(1500)))
    list(saver._source.search.check(fix=True, has_model=True))
    assert texts(saver.search("Where?", limit=1)) == ["Porto"]
