import asyncio

from langchain_hivemem.store import queries


async def test_calls_made_together_share_a_commit_and_no_value(store, monkeypatch):
    commits, real = [], queries.write
    monkeypatch.setattr(queries, "write", lambda *args: commits.append(len(args[1])) or real(*args))
    puts = [store.aput(("a",), str(n), {"n": [n]}) for n in range(50)]
    await asyncio.gather(*puts, store.aput(("a",), "large", {"text": "tea " * 10_000}))
    assert sorted(commits) == [1, 50]
    *found, again, absent = await asyncio.gather(
        *(store.aget(("a",), str(n)) for n in [*range(50), 0, 99])
    )
    assert ([item.value["n"][0] for item in found], absent) == (list(range(50)), None)
    assert again == found[0]
    assert again.value["n"] is not found[0].value["n"]


async def test_a_call_that_fails_or_is_cancelled_does_not_touch_the_others(store):
    values = {"good": {}, "bad": {"x": object()}, "cancelled": {}, "also": {}}
    tasks = [asyncio.create_task(store.aput(("a",), *each)) for each in values.items()]
    await asyncio.sleep(0)
    tasks[2].cancel()
    good, bad, _, also = await asyncio.gather(*tasks, return_exceptions=True)
    assert (good, also) == (None, None)
    assert "only what JSON can" in str(bad)
    assert sorted(item.key for item in await store.asearch(("a",))) == ["also", "good"]
