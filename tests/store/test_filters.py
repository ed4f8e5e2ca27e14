import pytest
from langgraph.store.base import PutOp

from tests.support.notes import keys

PETS = {
    "dog": {"kind": "dog", "age": 3, "day": "2026-02-01", "user": {"role": "admin"}},
    "cat": {"kind": "cat", "age": 10, "day": "2025-12-31", "user.role": "admin"},
    "fish": {"kind": "fish", "age": "9", "user": {"role": "admin"}, "user.role": "guest"},
    "stone": {"day": 5},
}
CASES = [
    ({"$or": [{"kind": "dog"}, {"kind": "cat"}]}, "cat dog"),
    ({"$or": [{"kind": "dog", "age": 4}, {"kind": "cat"}]}, "cat"),
    ({"$or": [{"kind": "dog"}, {"age": {"$gt": 9}}]}, "cat dog"),
    ({"$or": [{}, {"kind": "dog"}]}, "cat dog fish stone"),
    ({"$and": [{"kind": {"$in": ["dog", "cat"]}}, {"age": {"$in": [10, "9"]}}]}, "cat"),
    ({"$or": [{"$and": [{"kind": "dog"}, {"age": 3}]}, {"day": 5}], "day": 5}, "stone"),
    ({"kind": {"$in": ["dog", "fish"]}}, "dog fish"),
    ({"kind": {"$in": ("dog", None)}}, "dog stone"),
    ({"kind": {"$in": []}}, ""),
    ({"kind": {"$nin": ["dog", "fish"]}}, "cat stone"),
    ({"user.role": "admin"}, "cat dog"),
    ({"user.role": {"$ne": "admin"}}, "fish stone"),
    ({"user.role": {"a.b": 1}}, ""),
    ({"day": {"$gte": "2026-01-01"}}, "dog"),
    ({"day": {"$lt": "2026"}}, "cat stone"),
    ({"age": {"$gt": "8"}}, "cat fish"),
]


@pytest.mark.parametrize("max_listed", [5000, 0])
def test_a_filter_finds_its_matches_whether_or_not_the_index_lists_them(
    store, monkeypatch, max_listed
):
    monkeypatch.setattr("langchain_hivemem.store.queries._MAX_LISTED_ITEMS", max_listed)
    store.batch([PutOp(("a",), key, {**value, "t": "pet"}) for key, value in PETS.items()])
    for conditions, expected in CASES:
        for query in (None, "pet"):
            results = store.search(("a",), query=query, filter=conditions)
            assert sorted(keys(results)) == expected.split(), conditions


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_a_bad_filter_is_refused_even_when_nothing_is_stored(store):
    for conditions, message in [
        ({"$nor": [{"a": 1}]}, "'\\$nor' in place of a field"),
        ({"$or": {"a": 1}}, "takes a list of filters"),
        ({"$or": [{"a": {"$regex": "x"}}]}, "operator '\\$regex'"),
        ({"a.b": {"c.d": {"$like": 1}}}, "operator '\\$like'"),
        ({"a": {"$in": "xy"}}, "takes a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            store.search(("a",), filter=conditions)


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_a_range_does_not_parse_names_as_numbers_or_round_long_ids(store):
    store.put(("a",), "nan", {"name": "Nan", "id": "9007199254740993"})
    store.put(("a",), "infinity", {"name": "Infinity", "id": "9007199254740992"})
    assert keys(store.search(("a",), filter={"name": {"$gte": "Nan"}})) == ["nan"]
    assert keys(store.search(("a",), filter={"name": {"$gt": 5}})) == []
    assert keys(store.search(("a",), filter={"id": {"$gt": "9007199254740992"}})) == ["nan"]


def test_a_filter_can_have_any_number_of_fields(store):
    conditions = {f"k{n}": n for n in range(1500)} | {"t": "pet"}
    store.put(("a",), "match", conditions)
    for name in ("k0", "k1499"):
        store.put(("a",), name, conditions | {name: -1})
    for query in (None, "pet"):
        assert keys(store.search(("a",), query=query, filter=conditions)) == ["match"]
