import pytest

from langchain_hivemem import TaskMemory
from tests.task_memory.samples import call_memory_tool, png


@pytest.fixture
def save(tmp_path):
    memory = TaskMemory(":memory:", save_dir=tmp_path / "box" / "out")
    return lambda data, path: call_memory_tool(
        memory, "memory_save", handle=memory.put(data), path=path
    )


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_content_is_saved_byte_for_byte_in_new_folders(save, tmp_path):
    assert save(png(), "./charts\\märz.png").content == "Saved as charts/märz.png."
    assert (tmp_path / "box/out/charts/märz.png").read_bytes() == png()


@pytest.mark.parametrize(
    "path",
    [
        "../x",
        "a/../../x",
        "..\\x",
        "{folder}/x",
        "C:x",
        "a:b",
        "NUL.txt",
        "",
        ".",
        "a\0b",
        "x" * 300,
    ],
    ids=lambda path: repr(path[:12]),
)
def test_a_path_that_leaves_the_folder_or_names_no_file_is_refused(save, tmp_path, path):
    assert save("text", path.format(folder=tmp_path)).status == "error"
    assert files_under(tmp_path) == []


@pytest.mark.parametrize("path", ["symlink/x", "symlink/new/x", "dangling"])
def test_a_path_through_a_link_is_refused(save, tmp_path, path):
    outside, folder = tmp_path / "outside", tmp_path / "box" / "out"
    outside.mkdir()
    folder.mkdir(parents=True)
    (folder / "symlink").symlink_to(outside)
    (folder / "dangling").symlink_to(outside / "x")

    assert "link" in save("text", path).content
    assert list(outside.iterdir()) == []


def test_a_file_is_never_overwritten_but_saving_identical_content_succeeds(save, tmp_path):
    statuses = [save(text, "a.txt").status for text in ("first", "first", "other")]

    assert statuses == ["success", "success", "error"]
    assert (tmp_path / "box/out/a.txt").read_text() == "first"
