"""Every example in the README and the manual runs, and every link leads somewhere."""

import os
import re
import shlex
import traceback
import warnings

import pytest
import typer

from langchain_hivemem import settings
from langchain_hivemem.cli import app
from tests.support import crashes
from tests.support.openai_server import OpenAIServer
from tests.support.processes import ROOT, hivemem

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page, pipe, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    warnings.filterwarnings("error", module="langchain_hivemem")
    namespace = {"__name__": "example"}
    try:
        for block in blocks(page, "python"):
            exec(block, namespace)
    except BaseException:
        pipe.send(traceback.format_exc())


def assert_examples_run(page, folder, **environment):
    with OpenAIServer() as server:
        environment |= {"HOME": str(folder), "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "key"}
        process, reader = crashes.start(run_examples, page, folder=folder, environment=environment)
        failures = crashes.received(reader)
        process.join()
    assert (failures, server.refusals, process.exitcode) == ([], [], 0)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page, tmp_path):
    assert_examples_run(page, tmp_path)


def test_the_support_bot_runs_on_a_teams_servers(tmp_path, postgres_url, chroma_server):
    servers = {"HIVEMEM_LOCATION": postgres_url, "HIVEMEM_CHROMA": chroma_server.url}
    assert_examples_run(ROOT / "docs" / "teams.md", tmp_path, **servers)
    assert not (tmp_path / ".hivemem" / "hivemem.db").exists()


def test_the_commands_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "".join(blocks(ROOT / "docs" / "command-line.md", "sh")).replace("\\\n", "")
    for program, *args in map(shlex.split, script.splitlines()):
        done = hivemem(*args)
        assert (program, done.returncode) == ("hivemem", 0), done.stderr


def names_in(command):
    yield from (name for option in command.params for name in option.opts if name[:2] == "--")
    for name, inner in getattr(command, "commands", {}).items():
        yield name
        yield from names_in(inner)


def test_every_command_option_and_setting_is_documented():
    words = set(re.findall(r"[\w.-]+", (ROOT / "docs" / "command-line.md").read_text()))
    assert {*names_in(typer.main.get_command(app)), *settings.KEYS} - words == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
