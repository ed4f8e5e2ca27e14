import shutil
import sqlite3
import traceback
from contextlib import closing
from pathlib import Path

import pytest

from langchain_hivemem import HiveMemError
from langchain_hivemem.database import Database
from tests.support.files import contents
from tests.support.processes import run_python
from tests.support.servers import free_port


def test_a_file_is_refused_and_left_alone(tmp_path):
    file = tmp_path / "notes.txt"
    file.write_text("mine")
    with pytest.raises(HiveMemError, match=f"{file} is a file"):
        Database(file)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


def write_text_file(file):
    file.write_text("shopping list\n" * 100)


def create_foreign_database(file):
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("CREATE TABLE theirs (x)")


def create_newer_format(file):
    Database(file.parent).close()
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (write_text_file, "not a database"),
        (create_foreign_database, "another program's"),
        (create_newer_format, "format 99.*upgrade"),
    ],
)
def test_an_unusable_database_is_reported_and_left_unchanged(tmp_path, prepare, reason):
    prepare(tmp_path / "hivemem.db")
    before = contents(tmp_path)
    with pytest.raises(HiveMemError, match=f"{tmp_path}.*{reason}"):
        Database(tmp_path)
    assert contents(tmp_path) == before


def test_a_newer_format_on_postgres_is_refused(postgres_url):
    with Database(postgres_url).write() as tx:
        tx.run("INSERT INTO format VALUES (99)")
    with pytest.raises(HiveMemError, match=f"{postgres_url} has format 99"):
        Database(postgres_url)


def test_the_error_names_a_folder_that_is_not_writable():
    printed = run_python(
        """
        import os, tempfile
        from langchain_hivemem import HiveMemError
        from langchain_hivemem.database import Database

        if os.geteuid() == 0:  # Root may write anywhere.
            os.setuid(65534)
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            os.chmod(folder, 0o500)
            for location in (folder, folder + "/new"):
                try:
                    Database(location)
                except HiveMemError as error:
                    print(str(error).replace(os.path.realpath(folder), "FOLDER"))
            print(os.listdir(folder))
        """
    ).splitlines()
    assert printed[0].startswith("FOLDER is not writable")
    assert printed[1].startswith("cannot create the location FOLDER/new: Permission denied")
    assert printed[2] == "[]"


@pytest.mark.parametrize(
    "location",
    ["", 3, "mysql://u:hunter2@h/d", "host=h password=hunter2", Path("postgresql://u:hunter2@h/d")],
)
def test_an_invalid_location_is_refused_and_creates_no_folder(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="a folder, a postgresql:// URL") as caught:
        Database(location)
    assert "hunter2" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2%zz@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=hunter2",
    ],
)
def test_errors_never_contain_the_password(url):
    with pytest.raises(HiveMemError, match=r"127\.0\.0\.1") as caught:
        Database(url.format(port=free_port()))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_sqlalchemy_url_is_accepted(postgres_url):
    assert Database(postgres_url.replace("postgresql:", "postgresql+psycopg:")).name == postgres_url


def test_the_default_location_is_private_and_in_the_home_folder(home):
    assert Database(None).folder == home / ".hivemem"
    assert (home / ".hivemem").stat().st_mode & 0o777 == 0o700


def test_a_deleted_folder_is_recreated_even_if_an_object_was_left_open(folder):
    left_open = Database(folder)
    shutil.rmtree(folder)
    assert Database(folder).name == left_open.name
    assert (folder / "hivemem.db").exists()
