"""macOS and Windows. Their documented behavior is imposed on Linux."""

import errno
import os
import pickle
import sys
import time

import psutil
import pytest

from langchain_hivemem import HiveStore, Notes, settings
from langchain_hivemem.database import Database
from langchain_hivemem.tables import client
from langchain_hivemem.tables.schema import TableError
from tests.support.embeddings import WordEmbeddings
from tests.support.processes import hivemem, output_of, run_python, start_python
from tests.tables.test_client import SALES, rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It imitates the other systems")

WITH_LOCKED_FILES = """
    import sys
    from tests.support import windows
    windows.lock_open_files()
    from langchain_hivemem import HiveStore, Notes, settings
    from langchain_hivemem.search.chroma import shards
    from tests.support.embeddings import WordEmbeddings
    shards.LARGE_NAMESPACE.update(sqlite=1)
    def open_notes(location, **options):
        store = HiveStore(location, index={"embed": WordEmbeddings()})
        return Notes(store, project="shop", **options)
"""


@pytest.fixture
def new_workers():
    client.stop_idle_workers()
    yield
    client.stop_idle_workers()


def test_a_local_time_outside_windows_range_is_converted(monkeypatch):
    monkeypatch.setenv("TZ", "EST5")
    code = """
        from tests.support import windows
        windows.limit_local_time()
        from langchain_hivemem.core.clock import Clock
        for day in ("1965-05-03", "1970-01-01", "3500-01-01"):
            print(Clock().moment(Clock().since(day)))
    """
    assert run_python(code).splitlines() == [
        f"{day} 00:00:00-05:00" for day in ("1965-05-03", "1970-01-01", "3500-01-01")
    ]


def test_records_of_one_clock_tick_keep_their_order():
    code = """
        from tests.support import windows
        windows.coarsen_clock()
        from langchain_hivemem import Notes
        with Notes(":memory:", project="shop") as notes:
            times = [notes.remember(f"note {n}").created_at for n in range(30)]
        print(times == sorted(set(times)))
    """
    assert run_python(code, env=os.environ | {"HIVEMEM_EMBEDDING_PROVIDER": "none"}) == "True\n"


def test_a_user_is_erased_while_an_idle_process_has_chromas_files_open(folder, small_shards):
    erase = f"""{WITH_LOCKED_FILES}
    assert any(file.startswith(sys.argv[1] + "/chroma/") for file in windows.open_files())
    open_notes(sys.argv[1]).delete_user("ada")
    """
    with HiveStore(folder, index={"embed": WordEmbeddings()}) as store:
        idle = Notes(store, project="shop", user_id="ada")
        idle.remember("quokka secret")
        idle.search("tea", mode="semantic")

        run_python(erase, folder)

        assert list(folder.glob("chroma/*/*")) == []
        idle.remember("green tea")
        assert [note.text for note in idle.search("tea", mode="semantic")] == ["green tea"]


@pytest.mark.parametrize("ending", ["notes.store.close()", "pass"])
def test_a_location_in_memory_leaves_no_temporary_files(tmp_path, ending):
    code = f"""{WITH_LOCKED_FILES}
    notes = open_notes(":memory:")
    notes.remember("green tea")
    notes.search("tea", mode="semantic")
    {ending}
    """
    process = start_python(code, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert process.communicate() == ("", "")
    assert list(tmp_path.iterdir()) == []


def test_a_setting_is_saved_while_another_process_reads_the_file():
    settings.save("project", "old")
    code = f"""{WITH_LOCKED_FILES}
    import time
    time.sleep = lambda _: print("waiting", flush=True) or input()
    settings.save("project", "new")
    """
    with settings.config_file().open():
        process = start_python(code)
        assert process.stdout.readline() == "waiting\n"
    process.stdin.write("\n")
    output_of(process)
    assert settings.get("project") == "new"
    assert [file.name for file in settings.config_file().parent.iterdir()] == ["config.toml"]


def test_the_memory_limit_stops_a_worker_behind_a_launcher(monkeypatch, tmp_path, new_workers):
    launcher = tmp_path / "python"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(launcher))
    assert rows("SELECT sum(n) FROM data", SALES) == [(3,)]
    [shell] = [child for child in psutil.Process().children() if str(launcher) in child.cmdline()]
    [worker] = shell.children()

    monkeypatch.setattr(client, "QUERY_LIMITS", client.QueryLimits(megabytes=150))
    # DuckDB's own limit does not count the rows that Python holds.
    with pytest.raises(TableError, match="150 MB of memory"):
        rows("SELECT repeat('x', 400) || range FROM range(900000)", SALES)

    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)


def test_a_worker_that_dies_while_it_receives_is_reported_as_stopped(monkeypatch, new_workers):
    def write_to_dead_worker(*_):
        for child in psutil.Process().children():
            if "tables.worker" in str(child.cmdline()):
                child.kill()
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(pickle, "dump", write_to_dead_worker)
    with pytest.raises(TableError, match="stopped by the system"):
        client.parse(SALES, "text/csv")


def test_sql_returns_a_zoned_time_without_the_systems_zone_data(monkeypatch, new_workers):
    monkeypatch.setenv("PYTHONTZPATH", "")
    [(moment,)] = rows("SELECT TIMESTAMPTZ '2026-01-05 12:00+02'", SALES)
    assert moment.isoformat() == "2026-01-05T10:00:00+00:00"


def test_a_commit_flushes_the_drives_cache_on_macos(folder):
    with Database(folder).read() as tx:
        assert tx.value("PRAGMA fullfsync") == 1


def test_the_mcp_server_says_how_to_install_it_beside_mcp_1(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "1.30.0")
    done = hivemem("mcp")
    assert done.returncode == 1
    assert "this is 1.30.0" in done.stderr
    assert "uv tool install" in done.stderr
