import json

from langchain_hivemem import HiveSaver
from tests.recall.chats import write
from tests.support.processes import hivemem


def test_the_command_searches_conversations(folder, monkeypatch, clock):
    monkeypatch.setenv("HIVEMEM_LOCATION", str(folder))
    assert hivemem("conversations", "dog").stderr == "No message matches.\n"
    with HiveSaver(clock=clock) as saver:
        write(saver, "pets", "Our puppy \x1b[2J chews shoes", user_id="ada")
        write(saver, "bills", "The invoice is overdue", user_id="bob")
    first = hivemem("conversations", "dog").stdout.splitlines()[0].split("\t")
    assert first[1:4] == ["pets", "user", "Our puppy \\x1b[2J chews shoes"]
    [result] = json.loads(hivemem("conversations", "invoice", "--user", "bob", "--json").stdout)
    assert (result["thread_id"], result["message"]["content"]) == (
        "bills",
        "The invoice is overdue",
    )
    assert hivemem("conversations", "dog", "--until", "2020-01-01").stdout == ""
    assert hivemem("conversations", "dog", "--until", "soon").returncode == 2
