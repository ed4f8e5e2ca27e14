import copy
import pickle

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.storage import Storage


def test_the_least_recently_used_entry_is_dropped():
    cache = Cache(2)
    cache.put("a", 1)
    cache.put("b", 2)
    cache.get("a")
    cache.put("c", 3)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_a_value_that_is_too_large_is_not_cached_and_replaces_the_old_one():
    cache = Cache(5, size_of=len)
    cache.put("a", "old")
    cache.put("a", "much too long")
    assert cache.get("a") is None


def test_a_copy_starts_empty_and_works():
    cache = Cache(5, size_of=len)
    cache.put("a", "old")
    for copied in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        copied.put("b", "new")
        assert (copied.get("a"), copied.get("b")) == (None, "new")


def test_clearing_a_user_reaches_every_storage_on_the_location_and_no_other(tmp_path):
    first, second, elsewhere = (Storage(tmp_path / name) for name in "aab")
    by_user, mixed, other = second.cache(9, user_of=str), second.cache(9), elsewhere.cache(9)
    for cache in (by_user, mixed, other):
        cache.put("u1", 1)
        cache.put("u2", 2)

    first.clear_caches("u1")

    left = [(cache.get("u1"), cache.get("u2")) for cache in (by_user, mixed, other)]
    assert left == [(None, 2), (None, None), (1, 2)]
