"""Throwaway PostgreSQL, PgBouncer and Chroma servers on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psycopg


class MissingProgram(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_program(name, debian_package):
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    if not found:
        raise MissingProgram(f"{name} was not found; install {debian_package}")
    return found


class Server:
    """A server with a folder and a port of its own, which both last through a restart."""

    refuses_root = False

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hivemem-server-"))
        self.port = free_port()
        self.user = "nobody" if self.refuses_root and os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        log = self.folder / "log"
        with log.open("ab") as out:
            self.process = subprocess.Popen(
                self.command(), stdout=out, stderr=out, user=self.user, cwd=self.folder
            )
        deadline = time.monotonic() + 90
        while True:
            try:
                return socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
            except OSError:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.stop()
                    raise RuntimeError(f"the server did not start:\n{log.read_text()}") from None
                time.sleep(0.05)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Postgres(Server):
    refuses_root = True

    def __init__(self, *, durable=False):
        initdb, self.pg_ctl = (find_program(name, "postgresql") for name in ("initdb", "pg_ctl"))
        super().__init__()
        self.durable = durable
        self._run(initdb, "-U", "hivemem", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync={self.durable}"
        self._run(self.pg_ctl, "start", "-w", "-l", "log", "-o", options)

    def stop(self, mode="immediate"):
        self._run(self.pg_ctl, "stop", "-w", "-m", mode)

    def url(self, database="postgres"):
        return f"postgresql://hivemem@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Return the URL of a new, empty database."""
        name = f"db_{uuid.uuid4().hex}"
        self._administer(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self._administer(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _administer(self, sql):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(sql)

    def _run(self, *command):
        done = subprocess.run(
            [*command, "-D", "data"], cwd=self.folder, user=self.user, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()


class PgBouncer(Server):
    """A pooler in transaction mode, which hands its server connections out in turn."""

    refuses_root = True

    def __init__(self, postgres):
        self.program = find_program("pgbouncer", "pgbouncer")
        super().__init__()
        self.postgres = postgres
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=hivemem\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\n"
            "server_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
        )

    def command(self):
        return [self.program, "pgbouncer.ini"]

    def pooled(self, url):
        return url.replace(f":{self.postgres.port}/", f":{self.port}/")


class Chroma(Server):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def command(self):
        program = Path(sys.executable).with_name("chroma")
        return [program, "run", "--path", "data", "--host", "127.0.0.1", "--port", str(self.port)]
