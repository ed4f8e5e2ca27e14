"""Many queries at once share a few worker processes."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.runnables import RunnableLambda

from langchain_hivemem import TaskMemory
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.tables import client

SALES = "k,n\na,1\nb,2\n"


def config(user):
    return {"configurable": {"user_id": user}}


@pytest.mark.parametrize("users", [1, 20])
async def test_twenty_queries_at_once_share_a_few_workers_and_one_parse(folder, monkeypatch, users):
    send, jobs = client._Worker.send, []

    def record(worker, request, files):
        jobs.append((worker, request.job))
        return send(worker, request, files)

    client.stop_idle_workers()
    monkeypatch.setattr(client._Worker, "send", record)
    with TaskMemory(folder) as memory:
        handle = memory.put(SALES)
        [sql] = [tool for tool in memory.tools() if tool.name == "memory_sql"]
        answers = await asyncio.gather(
            *(
                sql.ainvoke(
                    {"handle": handle, "query": f"SELECT sum(n) + {n}00 FROM data"},
                    config(f"user{n % users}"),
                )
                for n in range(1, 21)
            )
        )
    assert all(f"{n}03" in answer for n, answer in enumerate(answers, 1))
    limit = client.MAX_WORKERS_PER_USER if users == 1 else client.MAX_WORKERS
    assert len({worker for worker, _ in jobs}) <= limit
    assert [job for _, job in jobs].count("parse") == 1


def test_one_users_slow_parsing_leaves_workers_for_another(folder, monkeypatch):
    send, entered, released = client._Worker.send, threading.Semaphore(0), threading.Event()

    def send_slowly(worker, request, files):
        if Scope.current().user_id == "ada":
            entered.release()
            assert released.wait(120)
        return send(worker, request, files)

    monkeypatch.setattr(client._Worker, "send", send_slowly)
    with TaskMemory(folder) as memory, ThreadPoolExecutor(client.MAX_WORKERS + 1) as threads:
        read = RunnableLambda(lambda handle: memory.load(handle).readable)

        def start(user, number):
            page = f"<!DOCTYPE html><html><body><p>Page {number}</p></body></html>"
            return threads.submit(read.invoke, memory.put(page, user_id=user), config(user))

        try:
            slow = [start("ada", number) for number in range(client.MAX_WORKERS)]
            assert all(entered.acquire(timeout=60) for _ in range(client.MAX_WORKERS_PER_USER))
            assert "Page 99" in start("bo", 99).result(60)
        finally:
            released.set()
        assert all("Page" in job.result() for job in slow)
