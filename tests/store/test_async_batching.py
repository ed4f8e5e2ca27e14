import asyncio

from langchain_hivemem.store import queries


async def test_concurrent_calls_share_a_commit_but_not_their_values(store, monkeypatch):
    commits, real = [], queries.ItemChanges

    def counted(items, *args, **options):
        commits.append(len(items))
        return real(items, *args, **options)

    monkeypatch.setattr(queries, "ItemChanges", counted)
    puts = [store.aput(("a",), str(n), {"n": [n]}) for n in range(50)]
    await asyncio.gather(*puts, store.aput(("a",), "large", {"text": "tea " * 10_000}))
    assert sorted(commits) == [1, 50]
    *items, again, absent = await asyncio.gather(
        *(store.aget(("a",), str(n)) for n in [*range(50), 0, 99])
    )
    assert ([item.value["n"][0] for item in items], absent) == (list(range(50)), None)
    assert again == items[0]
    assert again.value["n"] is not items[0].value["n"]


async def test_a_call_that_fails_or_is_cancelled_does_not_affect_the_others(store):
    values = {"good": {}, "bad": {"x": object()}, "cancelled": {}, "also": {}}
    tasks = [asyncio.create_task(store.aput(("a",), *entry)) for entry in values.items()]
    await asyncio.sleep(0)
    tasks[2].cancel()
    good, bad, _, also = await asyncio.gather(*tasks, return_exceptions=True)
    assert (good, also) == (None, None)
    assert "only what JSON can" in str(bad)
    assert sorted(item.key for item in await store.asearch(("a",))) == ["also", "good"]
