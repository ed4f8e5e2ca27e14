"""One user's slow model call or blocked write does not hold up another user's turn."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage

from langchain_hivemem import Hive, HiveChatMessageHistory, HiveStore, MessageWindow, Notes
from langchain_hivemem.search import semantic
from langchain_hivemem.store import decrypted
from tests.support.embeddings import WordEmbeddings
from tests.support.models import ScriptedModel
from tests.support.notes import keys, wait_for_background_jobs
from tests.support.processes import run_python

TIMEOUT = 60
SLOW_USERS = 3
LONG_CHAT = [
    kind(f"Remark {n} about the weather. " * 40)
    for n in range(12)
    for kind in (HumanMessage, AIMessage)
] + [HumanMessage("And now?")]


class Stall(WordEmbeddings):
    """A chat model's script and an embedding model, which block until `released` is set."""

    def __init__(self):
        super().__init__()
        self.entered, self.released = threading.Semaphore(0), threading.Event()

    def __call__(self, _=None):
        self.entered.release()
        assert self.released.wait(2 * TIMEOUT)
        return "A summary."

    def embed_query(self, text):
        if "stall" in text:
            self()
        return super().embed_query(text)


@pytest.fixture
def stall():
    yield (stall := Stall())
    stall.released.set()


@pytest.fixture
def hive(folder, stall):
    window = MessageWindow(max_tokens=2000, summarizer=ScriptedModel(script=stall))
    with (
        HiveStore(folder, index={"embed": stall}) as store,
        Hive(notes=Notes(store, project="shop"), window=window) as hive,
    ):
        yield hive
        stall.released.set()


def config(user):
    return {"configurable": {"user_id": user, "thread_id": user}}


def agent(hive):
    model = ScriptedModel(script=lambda _: "ok")
    return create_agent(model, checkpointer=hive.saver, middleware=hive.middleware())


async def use_history(hive, user):
    history = HiveChatMessageHistory(window=hive.window)
    await history.aadd_messages(LONG_CHAT)
    await history.aget_messages()


def search_notes(hive, user):
    [tool] = [tool for tool in hive.tools() if tool.name == "search_notes"]
    return tool.ainvoke({"query": "stall"}, config(user))


SLOW_CALLS = {
    "agent": lambda hive, user: agent(hive).ainvoke({"messages": LONG_CHAT}, config(user)),
    "wrap": lambda hive, user: hive.wrap(ScriptedModel(script=["ok"])).ainvoke(
        LONG_CHAT, config(user)
    ),
    "window": lambda hive, user: hive.window.ainvoke(LONG_CHAT),
    "history": use_history,
    "tool": search_notes,
    "retriever": lambda hive, user: hive.as_retriever().ainvoke("stall", config(user)),
    "store": lambda hive, user: hive.store.asearch(("notes",), query="stall"),
    "saver": lambda hive, user: hive.saver.asearch("stall"),
}


@pytest.mark.parametrize("slow_call", SLOW_CALLS.values(), ids=SLOW_CALLS)
async def test_a_turn_finishes_while_others_wait_for_a_model(hive, stall, slow_call):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(SLOW_USERS))
    hive.notes.remember("The shop sells tea")
    chat = agent(hive)

    async def say_hi():
        state = await asyncio.wait_for(chat.ainvoke({"messages": ["hi"]}, config("bo")), TIMEOUT)
        assert state["messages"][-1].text == "ok"

    await say_hi()
    tasks = [asyncio.create_task(slow_call(hive, f"user{n}")) for n in range(SLOW_USERS)]
    try:
        async with asyncio.timeout(TIMEOUT):
            for _ in tasks:
                while not stall.entered.acquire(blocking=False):
                    await asyncio.sleep(0.01)
        await say_hi()
        for task in tasks:
            assert task.cancel()
        await say_hi()
    finally:
        stall.released.set()


@pytest.mark.parametrize("count", [1, semantic.MAX_INLINE_ITEMS + 1])
def test_a_search_does_not_wait_for_the_vectors_of_other_users(folder, stall, count, caplog):
    with HiveStore(folder, index=False) as store:
        for n in range(count):
            store.put(("ada",), str(n), {"text": f"stall {n}"})
    with HiveStore(folder, index={"embed": stall, "fields": ["text"]}) as store:
        for key in ("tea", "milk"):
            store.put(("bo",), key, {"text": key})
            [found, *_] = store.search(("bo",), query=key)
            assert (found.key, found.score) == (key, pytest.approx(1))
        assert stall.entered.acquire(timeout=TIMEOUT)
        stall.released.set()
        wait_for_background_jobs()
    assert (len(stall.documents), caplog.messages) == (count + 2, [])


def test_a_write_does_not_wait_for_the_vectors_of_other_users(folder, stall, monkeypatch):
    monkeypatch.setattr(semantic, "WAIT_SECONDS", 0)
    with HiveStore(folder, index={"embed": stall}) as store:
        store.put(("ada",), "note", {"text": "stall"})
        for n in range(70):
            store.put(("bo",), "note", {"text": f"tea {n}"})
        assert stall.entered.acquire(timeout=TIMEOUT)
        assert keys(store.search(("bo",), query="tea")) == ["note"]
        stall.released.set()


def test_a_search_goes_between_the_steps_of_anothers_encrypted_index(folder, monkeypatch):
    monkeypatch.setattr(decrypted, "_ITEMS_PER_TURN", 2)
    copy, copied, searches = decrypted.DecryptedItems._copy, [], []

    def record(items, item_ids, paths):
        copied.append(len(item_ids))
        if not searches:
            searches.append(other.submit(store.search, ("bo",), query="tea"))
            [turns] = items._turns._semaphores.values()
            while len(turns.queue) < 2:
                time.sleep(0.01)
        copy(items, item_ids, paths)

    with (
        HiveStore(folder, index=False, encryption_key=bytes(range(32))) as store,
        ThreadPoolExecutor(1) as other,
    ):
        for user, key in [*(("ada", str(n)) for n in range(6)), ("bo", "note")]:
            store.put((user,), key, {"text": "tea"})
        monkeypatch.setattr(decrypted.DecryptedItems, "_copy", record)
        assert len(store.search(("ada",), query="tea")) == 6
        assert (keys(searches[0].result(TIMEOUT)), copied) == (["note"], [2, 1, 2, 2])


def test_a_program_exits_while_a_cancelled_summary_hangs():
    code = """
        import asyncio, threading
        from langchain_hivemem import MessageWindow
        from langchain_hivemem.utils import concurrency
        from tests.support.models import ScriptedModel

        async def main():
            entered = threading.Event()
            model = ScriptedModel(script=lambda _: entered.set() or threading.Event().wait())
            window = MessageWindow(max_tokens=1000, summarizer=model)
            task = asyncio.create_task(window.ainvoke(["word " * 2000, ("ai", "ok"), "hi"]))
            print(await asyncio.to_thread(entered.wait, 60))

        concurrency._EXIT_WAIT_SECONDS = 0
        asyncio.run(main())
    """
    assert run_python(code) == "True\n"
