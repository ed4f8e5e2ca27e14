import os
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import HealthCheck, settings

from tests.support import environment, servers

pytest_plugins = ["tests.support.notes", "tests.support.task_memory"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


class MovableClock:
    def __init__(self):
        self.now = datetime(2026, 3, 2, 9, tzinfo=UTC)

    def __call__(self):
        return self.now

    def advance(self, **span):
        self.now += timedelta(**span)


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    environment.isolate(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture
def clock():
    return MovableClock()


@pytest.fixture
def real_tokenizer(monkeypatch):
    monkeypatch.setenv("HIVEMEM_TOKENIZER", "tiktoken")


def serve(server_type, *args):
    try:
        server = server_type(*args)
    except servers.MissingProgram as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))
    with server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    """The cluster that tests share. A test that restarts it starts it again before it ends."""
    yield from serve(servers.Postgres)


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    yield from serve(servers.PgBouncer, postgres)


@pytest.fixture(scope="session")
def chroma_server():
    yield from serve(servers.Chroma)


@pytest.fixture
def postgres_url(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "memory"


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    """A new location, on each database in turn."""
    return request.getfixturevalue("folder" if request.param == "sqlite" else "postgres_url")
