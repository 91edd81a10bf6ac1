"""The servers under test: one host on SQLite, or two on PostgreSQL."""

import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.node import Node
from tests.support.postgres import cluster
from tests.support.programs import program
from tests.support.receiver import LOOPBACK
from tests.support.services import small_disk
from tests.support.waiting import eventually

DISK_MEGABYTES = 1500


class Site:
    def __init__(self, stack, database):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        self.folder.chmod(0o755)
        # None unless we are root.
        self.disk = stack.enter_context(small_disk(DISK_MEGABYTES))
        shifted = self._shiftable_clock()
        self.server = self.url = None
        if database != "sqlite":
            self.server = stack.enter_context(cluster(parent=self.disk))
            self.server.stop()
            self.server.environment |= shifted
            self.server.start()
            self.url = self.server.url
        pooled = stack.enter_context(self.server.pooler()) if database == "pgbouncer" else None
        self.nodes = []
        for name in "ab" if self.server else "a":
            data = (self.disk or self.folder) / f"data-{name}"
            common = {
                "FEEDSITE_URL": "http://soak.test",
                "FEEDSITE_LOG_LEVEL": "warning",
            } | LOOPBACK
            node = Node(
                self.folder / name, pooled or self.url, FEEDSITE_DATA_DIR=data, **common, **shifted
            )
            node.data = data
            stack.callback(node.kill)
            self.nodes.append(node)
        self.heal()

    def _shiftable_clock(self):
        library, source = self.folder / "clock.so", Path(__file__).with_name("clock.c")
        subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
        (self.folder / "shift").touch()
        self.shift_clock(0)
        return {"LD_PRELOAD": str(library), "CLOCK_SHIFT": str(self.folder / "shift")}

    def shift_clock(self, seconds):
        os.utime(self.folder / "shift", (0, 10**9 + seconds))

    def heal(self):
        """Start what is down, as a supervisor would. Everything else must recover unaided."""
        if self.server:
            self.server.start()
        for node in self.nodes:
            # A pooler may go on refusing for a moment.
            for attempts_left in reversed(range(5)):
                try:
                    node.process or node.start("--workers", 2 if node is self.nodes[0] else 1)
                    break
                except AssertionError:
                    node.kill()
                    if not attempts_left:
                        raise
        eventually(lambda: all(map(_is_healthy, self.nodes)), 60)

    @contextmanager
    def frozen(self):
        """No client learns anything meanwhile."""
        for node in self.nodes:
            os.killpg(node.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for node in self.nodes:
                os.killpg(node.process.pid, signal.SIGCONT)

    def sql(self, statement):
        return self.nodes[0].sql(statement)

    def logs(self):
        return "".join(node.log.read_text(errors="replace") for node in self.nodes)


def _is_healthy(node):
    with suppress(httpx.TransportError):
        return node.http.get("/healthz", timeout=5).is_success
