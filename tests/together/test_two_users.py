"""One agent with every part, and a second user who tries every way to read the first's text."""

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool

from langchain_hivemem import HiveMemError, HiveSaver, HiveStore, MessageWindow, Notes, TaskMemory
from langchain_hivemem.messages.turns import HANDLE
from tests.checkpoints.graphs import on, say
from tests.support.embeddings import WordEmbeddings
from tests.support.files import files_holding
from tests.support.models import ScriptedModel, call
from tests.support.processes import hivemem

SECRET, OWNER = "zq7xk9wv", "first@example.com"


@tool
def statement() -> str:
    """Fetch the bank statement."""
    return "code,amount\n" + f"{SECRET},1\n" * 2000


@tool
def echo(text: str) -> str:
    """Repeat a text."""
    return text[:100]


class Service:
    def __init__(self, location, save_dir):
        self.saver = HiveSaver(location, lookback_days=7, history_key="support")
        self.notes = Notes(HiveStore(location, index={"embed": WordEmbeddings()}), project="bank")
        reader = ScriptedModel(script=lambda prompt: prompt[-1].text[:300])
        self.memory = TaskMemory(location, embeddings=False, llm=reader, save_dir=save_dir)

    def run(self, config, *script, question="What is my code?"):
        """Return everything that the model was sent."""
        model = ScriptedModel(script=[*script, "Done."])
        middleware = [
            self.memory.middleware(accepts={"echo": ["text"]}),
            self.notes.middleware(),
            MessageWindow(max_tokens=50_000).middleware(),
        ]
        agent = create_agent(
            model, [statement, echo], checkpointer=self.saver, middleware=middleware
        )
        say(agent, question, config)
        return repr(model.prompts)


@pytest.fixture
def service(location, tmp_path):
    service = Service(location, tmp_path / "saved")
    note = call("remember_note", text=f"My code is {SECRET}")
    sent = service.run(on("owned", user_id=OWNER), call("statement"), note, question=SECRET)
    service.handle = HANDLE.search(sent)[0]
    service.note_id = Notes(service.notes.store, project="bank", user_id=OWNER).history()[0].id
    return service


def routes(service):
    handle = service.handle
    return [
        call("search_notes", query="code"),
        call("memory_read", handle=handle),
        call("memory_search", handle=handle, query="code"),
        call("memory_sql", handle=handle, query="SELECT * FROM data LIMIT 1"),
        call("echo", text=handle),
        call("memory_query", handle=handle, question="code"),
        call("memory_summarize", handle=handle),
        call("memory_extract", handle=handle, format="csv", fields=["code"]),
        call("memory_save", handle=handle, path="taken.csv"),
        call("search_notes", query="code", user_id=OWNER),
        call("remember_note", text="No code", supersedes=service.note_id),
    ]


@pytest.mark.parametrize("other", ["first@example", None])
def test_no_route_leads_from_one_user_to_another(service, other, tmp_path):
    with pytest.raises(HiveMemError, match="does not belong"):
        service.run(on("owned", user_id=other))
    assert SECRET not in service.run(on("theirs", user_id=other), *routes(service))
    assert not (tmp_path / "saved" / "taken.csv").exists()

    # The same routes are open to the owner, whose note is still there.
    service.run(on("again", user_id=OWNER), *routes(service)[:5])
    results = [m.text for m in service.saver.messages("again") if m.type == "tool"]
    assert [SECRET in result for result in results] == [True] * 5


def test_erase_says_what_it_would_delete_and_then_leaves_no_trace(service, location, monkeypatch):
    monkeypatch.setenv("HIVEMEM_LOCATION", str(location))
    service.run(on("theirs", user_id="second"), call("remember_note", text="I stay"))
    refused = hivemem("erase", OWNER, stdin="n\n")
    assert refused.returncode == 1
    assert f"Erase 1 thread, 1 artifact and 1 note of '{OWNER}'" in refused.stderr
    assert len(service.saver.threads()) == 2

    assert hivemem("erase", OWNER, "--yes").stdout == "Erased 1 thread, 1 artifact and 1 note.\n"
    if not isinstance(location, str):
        assert files_holding(location, SECRET) == files_holding(location, "first@") == []
    assert SECRET not in service.run(on("new", user_id=OWNER), *routes(service)[:2])
    assert "I stay" in service.run(on("later", user_id="second"))
