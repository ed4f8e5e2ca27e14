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
MODEL_SETTING = "MODEL = None"
FAIL_ON_WARNINGS = (
    "import warnings; warnings.filterwarnings('error', module='__main__|scripted|.*_hivemem')"
)

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read(path):
    return nbformat.read(path, as_version=4)


def run(notebook, **variables):
    quiet = {"HIVEMEM_TOKENIZER": "tiktoken", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    client.execute(cwd=FOLDER, env={**os.environ, **quiet, **variables})


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def stderr_texts(notebook):
    return [
        output.text
        for output in outputs(notebook)
        if output.get("name") == "stderr" and "building the font cache" not in output.text
    ]


def call_notebook_tool(body):
    offered = {tool["function"]["name"] for tool in body.get("tools", ())}
    names = offered & {"fetch_news", "export_orders"}
    return tool_call(names.pop()) if names and body["messages"][-1]["role"] == "user" else "OK."


@pytest.fixture(scope="module")
def font_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("matplotlib"))


@each_notebook
def test_a_notebook_runs_without_warnings_both_scripted_and_with_an_openai_client(
    path, home, font_cache
):
    notebook = read(path)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(MODEL_SETTING in source for source in code) == 1
    with OpenAIServer(call_notebook_tool) as server:
        # Both runs share a kernel, because imports take most of the time.
        use_server = (
            f"import os; os.environ.update(OPENAI_API_KEY='key', OPENAI_BASE_URL='{server.url}')"
        )
        switched = [
            source.replace(MODEL_SETTING, "MODEL = 'openai:gpt-5.6-luna'") for source in code
        ]
        sources = [FAIL_ON_WARNINGS, *code, use_server, *switched]
        notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources]
        run(notebook, MPLCONFIGDIR=font_cache)
    assert stderr_texts(notebook) == []
    assert server.requests
    assert server.refusals == []
    assert not (home / ".hivemem").exists()


@each_notebook
def test_a_notebook_is_saved_with_its_outputs_and_no_local_paths(path):
    notebook = read(path)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert {output.output_type for output in outputs(notebook)} >= {"stream", "execute_result"}
    assert stderr_texts(notebook) == []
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
