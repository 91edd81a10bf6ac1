"""The servers, the two hosts, and an application that writes."""

import random
import signal
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import dj_database_url
import psycopg

from tests.soak.platform.hosts import Host
from tests.support.postgres import cluster
from tests.support.services import redis_server

WRITES = [
    """INSERT INTO shop_order VALUES (%(id)s, %(total)s)
        ON CONFLICT (id) DO UPDATE SET total = excluded.total""",
    "UPDATE shop_order SET total = %(total)s WHERE id BETWEEN %(id)s AND %(id)s + 3",
    "DELETE FROM shop_order WHERE id = %(id)s AND total < %(total)s",
]
OPEN_TRANSACTIONS = """SELECT pid, application_name, state, (now() - xact_start)::text,
    pg_blocking_pids(pid), left(query, 120),
    ARRAY(SELECT mode FROM pg_locks l WHERE l.pid = a.pid AND locktype = 'advisory')
    FROM pg_stat_activity a WHERE xact_start IS NOT NULL"""


def connect(url):
    return psycopg.connect(url, autocommit=True, options="-c lock_timeout=20s")


def query(url, statement):
    with connect(url) as db:
        done = db.execute(statement)
        return done.description and done.fetchall()


class Site:
    def __init__(self, stack, is_pooled, seed):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        self.log = stack.enter_context((self.folder / "log").open("a", buffering=1))
        self.received, self.uses_redis = self.folder / "received", True
        self.received.touch()
        self.server, self.destination = (stack.enter_context(cluster()) for _ in range(2))
        query(self.server.url, "CREATE DATABASE shop")
        self.url = f"{self.server.url.rpartition('/')[0]}/shop"
        front = stack.enter_context(self.server.pooler()) if is_pooled else self.server.url
        self.settings = dj_database_url.parse(self.url, disable_server_side_cursors=is_pooled)
        self.ports = {
            "database": urlsplit(front).port,
            "destination": self.destination.port,
            "redis": stack.enter_context(redis_server(self.folder)),
        }
        self.hosts = [Host(stack, self), Host(stack, self)]
        # Whoever holds this stops the application's writes.
        self.writing, self.is_over = threading.RLock(), threading.Event()
        self.writer = threading.Thread(target=self._write, args=[random.Random(seed)], daemon=True)
        stack.callback(self.is_over.set)

    def open(self):
        assert self.hosts[0].run("migrate", "--run-syncdb").wait() == 0
        self.writer.start()
        self.deploy(uses_redis=True)

    def deploy(self, uses_redis):
        self.uses_redis = uses_redis
        for host in self.hosts:
            host.kill()
        self.supervise()

    def supervise(self):
        for host in self.hosts:
            host.supervise()

    def note(self, text):
        print(f"{time.time():.3f} == {text}", file=self.log)

    def logs(self):
        """Without the frames of tracebacks."""
        lines = (self.folder / "log").read_text(errors="replace").splitlines()
        return "\n".join(line for line in lines if line and not line.startswith((" ", "Traceback")))

    def waits(self):
        """The server's open transactions, and where each thread of each `upkeep` is."""
        start = (self.folder / "log").stat().st_size
        for host in self.hosts:
            host.process.send_signal(signal.SIGUSR1), time.sleep(0.5)
        stacks = (self.folder / "log").read_bytes()[start:].decode(errors="replace")
        return "\n".join([*map(str, query(self.url, OPEN_TRANSACTIONS)), stacks])

    def _write(self, dice):
        while not self.is_over.wait(0.05):
            with suppress(psycopg.Error), psycopg.connect(self.url, autocommit=True) as db:
                while not self.is_over.wait(0.04):
                    values = {"id": dice.randrange(30), "total": dice.randrange(10**6)}
                    with self.writing:
                        db.execute(dice.choice(WRITES), values)
