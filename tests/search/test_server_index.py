import json
import logging
import threading
from http.server import BaseHTTPRequestHandler

import chromadb
import httpx
import pytest

from langchain_hivemem import HiveMemError, HiveStore, Notes, settings
from langchain_hivemem.search import embedder
from langchain_hivemem.search.chroma import server
from tests.support.embeddings import dead_endpoint
from tests.support.loopback import LoopbackServer
from tests.support.notes import nearest, texts

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture
def client(chroma_server):
    """A client of the server, which holds no collection yet."""
    with chromadb.HttpClient(chroma_server.url) as connected:
        for collection in connected.list_collections():
            connected.delete_collection(collection.name)
        yield connected


def test_the_server_ranks_and_holds_no_text(
    location, chroma_server, client, open_notes, only_chroma
):
    settings.save("chroma", chroma_server.url)
    notes = open_notes(location)
    notes.remember_many({"text": f"note{n} topic{n}"} for n in range(120))
    rare = notes.remember("far away", type="decision")
    assert nearest(notes, "topic7 note7") == "note7 topic7"
    assert texts(notes.search("note7", type="decision")) == ["far away"]
    notes.forget(rare.id)
    notes.search("anything")
    [collection] = client.list_collections()
    records = collection.get()
    assert (len(records["ids"]), set(records["documents"]), set(records["metadatas"])) == (
        120,
        {None},
        {None},
    )


def test_locations_on_one_server_stay_apart(folder, postgres_url, client, open_notes, only_chroma):
    one, other = open_notes(folder, chroma=client), open_notes(postgres_url, chroma=client)
    for notes, text in [(one, "green tea"), (other, "black coffee")] * 2:
        notes.remember(text)
        [found] = notes.search(text, mode="semantic")
        assert (found.text, found.score) == (text, pytest.approx(1))
    private = Notes(one.store, user_id="someone")
    private.remember("warm milk")
    private.search("milk")  # This makes its vector.
    one.delete_user("someone")
    assert [collection.count() for collection in client.list_collections()] == [1, 1]


@pytest.mark.parametrize("lost", ["collection", "vectors"])
def test_an_emptied_server_is_filled_again(folder, client, open_notes, only_chroma, words, lost):
    notes = open_notes(folder, chroma=client)
    notes.remember("green tea")
    notes.search("tea")
    [collection] = client.list_collections()
    if lost == "collection":
        client.delete_collection(collection.name)
    else:
        collection.delete(collection.get()["ids"])
    assert nearest(notes, "anything") == "green tea"
    assert words.documents == ["green tea"]


def test_work_continues_while_the_server_is_down_and_the_index_catches_up(
    postgres_url, chroma_server, client, open_notes, caplog
):
    notes = open_notes(postgres_url, chroma=chroma_server.url)
    notes.remember("green tea")
    notes.search("tea")
    chroma_server.stop()
    try:
        notes.remember("black coffee")
        for mode in ("hybrid", "keyword", "semantic"):
            assert notes.search("coffee", mode=mode)[0].text == "black coffee"
        private = Notes(notes.store, user_id="someone")
        private.remember("warm milk")
        private.search("milk")  # This makes its vector.
        for _ in range(2):  # The second call fails too, although no row is left.
            with pytest.raises(HiveMemError, match="erase the user again"):
                notes.delete_user("someone")
    finally:
        chroma_server.start()
    assert nearest(notes, "coffee") == "black coffee"
    assert [collection.count() for collection in client.list_collections()] == [2]
    [warning] = caplog.messages
    assert f"cannot use Chroma at {chroma_server.url}" in warning


class LimitingProxy(BaseHTTPRequestHandler):
    """Forwards calls to Chroma. Like Chroma Cloud, it refuses those with over 300 records."""

    def answer(self):
        proxy, body = (
            self.server.service,
            self.rfile.read(int(self.headers["Content-Length"] or 0)),
        )
        request = json.loads(body or "{}")
        proxy.calls.append((self.command, self.path.rpartition("/")[2]))
        is_large = max(len(request.get("ids") or ()), request.get("n_results", 0)) > 300
        if is_large or (proxy.refusing and self.path.endswith("/query")):
            status, data = proxy.status, json.dumps({"error": proxy.error, "message": "quota"})
        else:
            headers = {"Content-Type": "application/json"}
            response = proxy.client.request(self.command, self.path, content=body, headers=headers)
            status, data = response.status_code, response.text
        self.send_response(status)
        self.send_header("Content-Length", str(len(data.encode())))
        self.end_headers()
        self.wfile.write(data.encode())

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("status", "error"), [(422, "QuotaExceeded"), (500, "InternalError")])
def test_a_servers_limits_are_respected_and_a_refusal_drops_nothing(
    folder, chroma_server, client, open_notes, caplog, status, error
):
    with (
        LoopbackServer(LimitingProxy) as proxy,
        httpx.Client(base_url=chroma_server.url) as upstream,
    ):
        vars(proxy).update(client=upstream, calls=[], refusing=False, status=status, error=error)
        notes = open_notes(folder, chroma=proxy.url)
        notes.remember_many({"text": f"note{n} topic{n}"} for n in range(700))
        assert nearest(notes, "note7 topic7") == "note7 topic7"
        assert len(notes.search("note7", mode="semantic", limit=400)) == 400
        assert (("POST", "query") in proxy.calls, caplog.messages) == (True, [])

        proxy.refusing = True
        assert nearest(notes, "note9 topic9") == "note9 topic9"
        assert "quota" in caplog.text
    assert "DELETE" not in dict(proxy.calls)
    assert [collection.count() for collection in client.list_collections()] == [700]


def test_a_server_that_never_answers_does_not_block_a_search(
    folder, open_notes, monkeypatch, caplog
):
    monkeypatch.setattr(server, "_CONNECT_SECONDS", 0.1)
    with dead_endpoint(silent=True) as url:
        notes = open_notes(folder, chroma=url)
        notes.remember("green tea")
        assert nearest(notes, "anything") == "green tea"
    assert "timed out" in caplog.text


class StallingProxy(LimitingProxy):
    """Never answers the requests whose path contains `stalls_at`."""

    def answer(self):
        proxy = self.server.service
        if proxy.stalls_at and proxy.stalls_at in self.path:
            proxy.stalled.append(self.path)
            proxy.released.wait(120)
        else:
            super().answer()

    do_GET = do_POST = do_PUT = do_DELETE = answer


@pytest.fixture
def stalling(chroma_server, monkeypatch):
    for name in ("_SEARCH_SECONDS", "_CALL_SECONDS"):
        monkeypatch.setattr(server, name, 2)
    monkeypatch.setattr(embedder, "_SLOW_SECONDS", 0.5)
    with (
        LoopbackServer(StallingProxy) as proxy,
        httpx.Client(base_url=chroma_server.url) as upstream,
    ):
        vars(proxy).update(client=upstream, calls=[], refusing=False, stalls_at=None, stalled=[])
        proxy.released = threading.Event()
        yield proxy
        proxy.released.set()


@pytest.mark.parametrize(
    ("given", "stalls_at"), [("url", "/identity"), ("url", "/query"), ("client", "/upsert")]
)
def test_a_server_that_stalls_is_asked_once_and_searches_use_sql(
    folder, stalling, open_notes, caplog, given, stalls_at
):
    chroma = stalling.url if given == "url" else chromadb.HttpClient(stalling.url)
    stalling.stalls_at = stalls_at
    for _ in range(2):  # A server may open the notes for each request.
        notes = open_notes(folder, chroma=chroma)
        notes.remember("green tea")
        assert nearest(notes, "anything") == "green tea"
    [warning] = caplog.messages
    assert ("timed out" in warning, len(stalling.stalled)) == (True, 1)


def test_an_erasure_reports_a_server_that_stalls(folder, stalling, open_notes):
    notes = open_notes(folder, chroma=chromadb.HttpClient(stalling.url), user_id="ada")
    notes.remember("green tea")
    notes.search("tea")
    stalling.stalls_at = "/collections"
    with pytest.raises(HiveMemError, match=r"timed out.*erase the user again"):
        notes.delete_user("ada")


def test_a_password_is_in_no_message_or_log(folder, chroma_server, open_notes, caplog):
    caplog.set_level(logging.DEBUG)
    with dead_endpoint() as dead:
        for url in (chroma_server.url, dead):
            notes = open_notes(folder, chroma=url.replace("//", "//ada:s3cr%40t-word@"))
            notes.remember("green tea")
            assert nearest(notes, "anything") == "green tea"
    assert "ada:***@" in caplog.text
    assert "s3cr" not in caplog.text


@pytest.mark.parametrize(
    "url", ["ada:s3cret@localhost:8000", "http://ada:s3cret/x@localhost", "ftp://ada:s3cret@x", 5]
)
def test_a_bad_address_is_refused_without_its_password(url):
    with pytest.raises(ValueError, match="such as http://localhost:8000") as refusal:
        Notes(HiveStore(":memory:", chroma=url))
    assert "s3cret" not in str(refusal.value)
