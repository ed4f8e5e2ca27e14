import json

from langchain_hivemem import Hive, HiveSaver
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


def test_a_chat_history_is_searched_shown_and_explained():
    with Hive(project="p") as hive:
        hive.history("chat", user_id="ada").add_messages(["I moved to Porto.", ("ai", "Thanks!")])
    assert "\tchat\tuser\tI moved to Porto." in hivemem("conversations", "Porto").stdout
    assert hivemem("threads", "chat").stdout.startswith("human\tI moved to Porto.")
    done = hivemem("explain", "Where do I live?", "--user", "ada", "--project", "p")
    assert "I moved to Porto.\tincluded" in done.stdout
    assert "Thanks!\tleft out: it is only a courtesy" in done.stdout
    assert "Of 8,000 tokens" in done.stderr
    other = hivemem("explain", "Where do I live?", "--user", "ada", "--project", "q")
    assert (other.stdout, "check --user" in other.stderr) == ("", True)
