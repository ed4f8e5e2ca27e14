import json

import pytest

from langchain_hivemem import Notes
from tests.support.processes import hivemem

LINES = '{"text": "Grüße aus Köln"}\n{"text": "Café für 5 €", "type": "pattern"}\n'


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    monkeypatch.setenv("HIVEMEM_PROJECT", "shop")
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")


def import_bytes(tmp_path, data, *options):
    (tmp_path / "notes.jsonl").write_bytes(data)
    return hivemem("import", tmp_path / "notes.jsonl", *options)


def saved_texts(**options):
    with Notes(**options) as notes:
        return [note.text for note in notes.history()][::-1]


def test_an_export_imports_with_every_field_and_is_safe_to_repeat(location, tmp_path, monkeypatch):
    with Notes(author="Ada", session="monday") as notes:
        old = notes.remember("Redis \u2028\0\ud800", type="decision", alternatives=["SQL: slow"])
        notes.remember("Valkey", type="error", solution="s", prevention="p", supersedes=old.id)
        Notes(notes.store, project="next.js", user_id="a@example.com").remember("private")
    assert "Exported 2 notes of shop" in hivemem("export").stderr
    file = tmp_path / "notes.jsonl"
    hivemem("export", file, "--all")

    monkeypatch.setenv("HIVEMEM_LOCATION", str(location))
    assert hivemem("import", file).stdout == "Imported 3 notes into 'next.js', 'shop'.\n"
    assert hivemem("import", file).stdout == "Imported 0 notes; 3 already there.\n"
    assert hivemem("export", "--all").stdout == file.read_text()
    with Notes() as notes:
        assert [note.text for note in notes.search("redis valkey private")] == ["Valkey"]


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("cp1252"),
        LINES.replace("\n", "\r\n").encode(),
        LINES.replace("\n", "\r").encode(),
        LINES.replace("\n", " \n\n\ufeff").encode(),
        LINES.strip().encode(),
    ],
    ids=["bom", "utf-16", "cp1252", "crlf", "cr", "concatenated", "no last newline"],
)
def test_import_accepts_the_encodings_and_line_endings_that_editors_write(tmp_path, data):
    assert import_bytes(tmp_path, data).returncode == 0
    assert saved_texts() == ["Grüße aus Köln", "Café für 5 €"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('["text"]', "must have fields"),
        ('{"txt": "x"}', "no field 'txt'"),
        ('{"text": "x", "reason": "y"}', "reason belongs to type decision"),
        ('{"text": "x", "created_at": "03/04/24"}', "created_at is"),
        ('{"text": "x", "author": ["Ada"]}', "author must be text"),
        ('{"text": "x", "supersedes": "gone"}', "no shared note with that id"),
        ('{"text": "edited", "id": "first"}', "a note that says something else"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_and_nothing_is_imported(tmp_path, line, message):
    done = import_bytes(tmp_path, f'{{"text": "good", "id": "first"}}\n\n{line}\n'.encode())
    assert done.returncode == 2
    assert done.stderr.startswith("error: line 3: ")
    assert message in done.stderr
    assert saved_texts() == []


def test_importing_a_newer_export_marks_the_notes_that_were_superseded():
    old, new = {"id": "1", "text": "Redis"}, {"id": "2", "text": "Valkey", "supersedes": "1"}
    hivemem("import", "-", stdin=json.dumps(old))
    for records in ([{**old, "superseded_by": "2"}, new], [old]):
        hivemem("import", "-", stdin="\n".join(map(json.dumps, records)))
        assert "Redis" not in hivemem("context").stdout
    assert saved_texts() == ["Redis", "Valkey"]


def test_an_export_as_a_user_has_no_other_users_notes():
    for text, options in [("shared", []), ("own", ["--user", "ada"]), ("other", ["--user", "bo"])]:
        hivemem("remember", text, "--project", "blog", *options)
    lines = hivemem("export", "--all", "--user", "ada").stdout.splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["shared", "own"]


def test_the_project_option_overrides_the_file(tmp_path):
    import_bytes(tmp_path, b'{"text": "tea", "project": "old"}', "--project", "new")
    assert (saved_texts(project="old"), saved_texts(project="new")) == ([], ["tea"])


def test_a_file_that_is_missing_binary_or_too_large_is_refused(tmp_path, monkeypatch):
    assert "does not exist" in hivemem("import", tmp_path / "missing").stderr
    assert "not text" in import_bytes(tmp_path, bytes(range(256)) * 3 + b"\x81").stderr
    monkeypatch.setattr("langchain_hivemem.cli.notes._MAX_FILE_BYTES", 10)
    assert "over 10 bytes" in import_bytes(tmp_path, LINES.encode()).stderr


def test_pins_and_sources_are_kept_and_an_export_without_them_is_read():
    # An export of format 1 has neither `pinned` nor `sources`.
    old_line = (
        '{"id": "1", "text": "Redis", "type": "decision", "reason": null, "alternatives": ["SQL"],'
        ' "solution": null, "prevention": null, "category": null, "project": "shop",'
        ' "session": "s", "author": "Ada", "user_id": null,'
        ' "created_at": "2026-03-02T09:00:00+00:00", "supersedes": null, "superseded_by": null}'
    )
    new_record = {"text": "Tea", "type": "fact", "pinned": True, "sources": ["m1", "m2"]}
    hivemem("import", "-", stdin=f"{old_line}\n{json.dumps(new_record)}")
    old, new = map(json.loads, hivemem("export").stdout.splitlines())
    assert (old["alternatives"], old["pinned"], old["sources"]) == (["SQL"], False, [])
    assert new_record.items() <= new.items()
    assert "true or false" in hivemem("import", "-", stdin='{"text": "x", "pinned": "no"}').stderr


def test_an_export_does_not_overwrite_the_database(home):
    hivemem("remember", "tea")
    assert "is a location's database" in hivemem("export", home / ".hivemem/hivemem.db").stderr
    assert saved_texts() == ["tea"]
