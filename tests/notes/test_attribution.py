import getpass
import subprocess

import pytest

from langchain_hivemem import HiveStore, Notes, settings


def git(folder, *arguments):
    subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True)


@pytest.fixture
def repository(tmp_path):
    git(tmp_path, "config", "--global", "user.name", "Global Name")
    git(tmp_path, "config", "--global", "user.email", "someone@example.com")
    git(tmp_path, "init", "news")
    git(tmp_path / "news", "commit", "--allow-empty", "-m", "Start")
    return tmp_path / "news"


@pytest.fixture
def note_in(monkeypatch):
    def remember(folder):
        monkeypatch.chdir(folder)
        return Notes(HiveStore(":memory:", index=False)).remember("tea")

    return remember


def test_the_repositorys_user_name_overrides_the_global_one(repository, note_in):
    assert note_in(repository).author == "Global Name"
    git(repository, "config", "user.name", "Zoë Local")
    assert note_in(repository).author == "Zoë Local"


def test_subfolders_worktrees_and_clones_share_a_project(repository, note_in, tmp_path):
    (repository / "src").mkdir()
    git(repository, "worktree", "add", "../linked")
    git(tmp_path, "clone", "--bare", "news", "hub.git")
    git(tmp_path, "clone", "hub.git", "copy")
    places = [repository, repository / "src", tmp_path / "linked", tmp_path / "copy"]
    assert {note_in(place).project for place in places} == {"news"}
    git(repository, "remote", "add", "origin", "https://example.com/acme/news.git")
    assert {note_in(place).project for place in places} == {"example.com/acme/news"}


def test_every_form_of_a_remote_url_gives_one_project_without_the_password(repository, note_in):
    for url in [
        "git@example.com:acme/news.git",
        "ssh://git@example.com:2222/acme/news",
        "https://ada:s3cret@Example.com/Acme/news.git/",
    ]:
        git(repository, "config", "remote.upstream.url", url)
        assert note_in(repository).project == "example.com/acme/news"


def test_with_no_repository_or_no_git_the_folder_and_login_are_used(tmp_path, note_in, monkeypatch):
    for _ in range(2):
        note = note_in(tmp_path)
        assert (note.project, note.author) == (tmp_path.name, getpass.getuser())
        monkeypatch.setenv("PATH", "")


def test_the_project_setting_overrides_git(repository, note_in):
    settings.save("project", "chosen")
    assert note_in(repository).project == "chosen"


def test_the_session_comes_from_the_environment_or_is_fixed_for_the_process(
    tmp_path, note_in, monkeypatch
):
    assert note_in(tmp_path).session == note_in(tmp_path).session is not None
    monkeypatch.setenv("HIVEMEM_SESSION", "monday")
    assert note_in(tmp_path).session == "monday"
