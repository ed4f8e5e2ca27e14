import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import hivemem, run_python


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    monkeypatch.setenv("HIVEMEM_PROJECT", "shop")


def remember(*arguments):
    return re.search(r"[0-9a-f]{16}", hivemem("remember", *arguments).stdout)[0]


def run_json(*arguments):
    return json.loads(hivemem(*arguments, "--json").stdout)


def test_a_decision_is_remembered_once_and_found_by_meaning(location, monkeypatch):
    monkeypatch.setenv("HIVEMEM_LOCATION", str(location))
    decision = ["Keep puppies indoors", "--type", "decision", "--reason", "It is cold"]
    decision += ["--alternative", "yard: wet", "--alternative", "shed: dark"]
    note_id = remember(*decision)
    remember("The invoice is late")
    assert hivemem("remember", *decision).stdout.startswith(f"Already remembered as {note_id}")
    best = run_json("search", "dog", "--semantic")[0]
    assert (best["id"], best["alternatives"]) == (note_id, ["yard: wet", "shed: dark"])
    assert run_json("search", "dog", "--keyword") == []
    assert [note["id"] for note in run_json("search", "late", "--type", "decision")] == [note_id]


def test_history_context_stats_and_forget_reflect_a_superseded_note():
    old = remember("Cache in Redis")
    new = remember("Cache in Valkey", "--supersedes", old)
    assert [note["superseded_by"] for note in run_json("history", "--since", "1d")] == [None, new]
    assert re.findall(r"Cache in \w+", hivemem("context", "cache").stdout) == ["Cache in Valkey"]
    assert run_json("stats")[0]["by_type"] == {"learning": 1}
    assert "superseded: 1" in hivemem("stats").stdout
    assert hivemem("forget", new).stdout.startswith(f"Forgot {new}. The older note")
    again = hivemem("forget", new)
    assert (again.returncode, f"there is no note {new}" in again.stderr) == (1, True)


def test_projects_and_users_are_chosen_by_option():
    remember("blog tea", "--project", "blog")
    remember("private tea", "--user", "ada")
    nothing = hivemem("search", "tea", "--keyword")
    assert (nothing.stdout, nothing.stderr) == ("", "No note in shop matches.\n")
    assert len(run_json("search", "tea", "--keyword", "--all-projects")) == 1
    assert len(run_json("search", "tea", "--keyword", "--all-projects", "--user", "ada")) == 2


def test_a_pipe_gets_a_line_per_note_and_a_terminal_a_paragraph_without_escapes():
    remember("tea\n\x1b[2Jsecond line", "--category", "drinks")
    [line] = hivemem("history").stdout.splitlines()
    assert line.split("\t")[3] == r"tea \x1b[2Jsecond line Category: drinks"
    reader, terminal = pty.openpty()
    program = Path(sys.executable).with_name("hivemem")
    subprocess.run([program, "search", "tea", "--keyword"], stdout=terminal, check=True)
    shown = os.read(reader, 4096).decode().splitlines()
    os.close(reader)
    os.close(terminal)
    assert shown[1:4] == ["    tea", r"    \x1b[2Jsecond line", "    Category: drinks"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["remember", ""], "text is empty"),
        (["remember", "x", "--solution", "y"], "solution belongs to type error"),
        (["remember", "x", "--type", "idea"], "decision"),
        (["search", "x", "--since", "last spring"], "since is 'last spring'; write a span"),
        (["search", "x", "--semantic", "--keyword"], "--semantic or --keyword"),
    ],
)
def test_invalid_usage_is_refused_with_the_reason(arguments, message):
    done = hivemem(*arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_quick_commands_do_not_load_what_they_do_not_use():
    code = """
        import sys
        from tests.support.processes import hivemem
        for command in (["search", "tea", "--keyword"], ["remember", "tea"]):
            assert hivemem(*command).returncode == 0
            print([*{"numpy", "chromadb", "langchain", "langsmith"} & set(sys.modules)])
    """
    assert run_python(code) == "[]\n[]\n"


def test_a_piped_note_is_pinned_and_shown_whole():
    done = hivemem(
        "remember", "-", "--pin", "--type", "fact", stdin="\ufeffGrüße\r\n\x1b[2Jtwo\r\n"
    )
    note_id = re.search(r"[0-9a-f]{16}", done.stdout)[0]
    lines = hivemem("show", note_id).stdout.splitlines()
    assert lines[1:4] == ["text:       Grüße", r"            \x1b[2Jtwo", "type:       fact"]
    assert "pinned:     yes" in lines
    assert run_json("show", note_id)[0]["pinned"] is True
    assert "text is empty" in hivemem("remember", "-").stderr
    assert "over 1,000,000 bytes" in hivemem("remember", "-", stdin="x" * 1_000_001).stderr


def test_history_stats_and_show_say_that_private_notes_are_left_out():
    note_id = remember("private tea", "--user", "ada")
    assert "Left out: 1 private note; --user" in hivemem("history").stderr
    assert "left out:   1 private note" in hivemem("stats").stdout
    assert "needs --user" in hivemem("show", note_id).stderr
    assert hivemem("history", "--user", "ada").stderr == ""
