import pytest

from langchain_hivemem.store.catalog import Lookup
from langchain_hivemem.store.entries import NewItem


@pytest.mark.parametrize(
    ("key", "value", "plans"),
    [
        ("other", {"text": "coffee"}, [["old"]]),
        ("other", {"text": "tea"}, [["old"], ["old", "other"]]),
        ("new", {}, [["old"], ["new", "old"]]),
        ("old", None, [["old"], []]),
    ],
)
def test_a_plan_runs_again_only_if_what_it_read_has_changed(store, key, value, plans):
    store.put(("a",), "old", {"text": "tea"})
    seen = []

    def plan(results):
        seen.append(sorted(item.key for item in results["a",]))
        if len(seen) == 1:
            store.put(("a",), key, value)
        return {(("a",), "result"): NewItem(("a",), "result", {"saw": seen[-1]}, [])}

    store._catalog.revise({("a",): Lookup({"new"}, {"tea"})}, plan, lambda tx: None)
    assert seen == plans
    assert store.get(("a",), "result").value == {"saw": plans[-1]}
