from uuid import UUID

import pytest

from langchain_hivemem import HiveSaver, Notes
from langchain_hivemem.core.arguments import identifier


def test_a_number_or_a_uuid_is_converted_to_a_string():
    assert [identifier(value, "id") for value in (7, UUID(int=1))] == ["7", str(UUID(int=1))]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("", "empty"),
        ("a\0", "cannot be stored"),
        ("\ud800", "cannot be stored"),
        (True, "text"),
        ("é" * 501, "1,002 bytes long; the limit is 1,000"),
    ],
)
def test_an_id_that_cannot_be_stored_is_refused_with_the_reason(value, reason):
    with pytest.raises(ValueError, match=f"user_id .*{reason}"):
        HiveSaver(":memory:").delete_user(value)


def test_passing_a_record_instead_of_its_id_gives_a_clear_error(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    notes = Notes(":memory:")
    with pytest.raises(ValueError, match=r"not a Note; pass its \.id"):
        notes.forget(notes.remember("tea"))
