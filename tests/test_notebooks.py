"""The notebooks run in a real kernel. `python -m tests.test_notebooks` saves their outputs."""

import os
import re
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import environment
from tests.support.openai_server import OpenAIServer, tool_call
from tests.support.processes import ROOT

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
SWITCH = "MODEL = None"
STRICT = "import warnings; warnings.filterwarnings('error', module='__main__|scripted|.*_hivemem')"

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read(path):
    return nbformat.read(path, as_version=4)


def run(notebook, **variables):
    quiet = {"HIVEMEM_TOKENIZER": "tiktoken", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    client.execute(cwd=FOLDER, env={**os.environ, **quiet, **variables})


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def complaints(notebook):
    return [
        output.text
        for output in outputs(notebook)
        if output.get("name") == "stderr" and "building the font cache" not in output.text
    ]


def use_the_notebooks_tool(body):
    offered = {tool["function"]["name"] for tool in body.get("tools", ())}
    own = offered & {"fetch_news", "export_orders"}
    return tool_call(own.pop()) if own and body["messages"][-1]["role"] == "user" else "OK."


@pytest.fixture(scope="module")
def font_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("matplotlib"))


@each_notebook
def test_a_notebook_runs_quietly_with_no_key_and_then_with_a_real_client(path, home, font_cache):
    notebook = read(path)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(SWITCH in source for source in code) == 1
    with OpenAIServer(use_the_notebooks_tool) as server:
        # Both runs share a kernel, because imports take most of the time.
        key = f"import os; os.environ.update(OPENAI_API_KEY='key', OPENAI_BASE_URL='{server.url}')"
        switched = [source.replace(SWITCH, "MODEL = 'openai:gpt-4o-mini'") for source in code]
        notebook.cells = [nbformat.v4.new_code_cell(s) for s in [STRICT, *code, key, *switched]]
        run(notebook, MPLCONFIGDIR=font_cache)
    assert complaints(notebook) == []
    assert server.requests
    assert server.refusals == []
    assert not (home / ".hivemem").exists()


@each_notebook
def test_a_notebook_is_saved_with_its_outputs_and_nothing_of_the_machine(path):
    notebook = read(path)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert {output.output_type for output in outputs(notebook)} >= {"stream", "execute_result"}
    assert complaints(notebook) == []
    assert not any(cell.metadata for cell in notebook.cells)
    assert not re.search(r"(?<![\w+/])/(tmp|home|root|Users|var)/", path.read_text("utf-8"))
    assert path.stat().st_size < 150_000


def save_outputs():
    with tempfile.TemporaryDirectory() as home:
        environment.isolate(Path(home))
        for path in NOTEBOOKS:
            notebook = read(path)
            run(notebook)
            nbformat.write(notebook, path)


if __name__ == "__main__":
    save_outputs()
