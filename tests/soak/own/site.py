"""The project under test: its database, its releases, and which of them are running."""

import json
import math
import socket
import tempfile
import threading
import time
from pathlib import Path

from tests.soak.own.databases import PostgreSQL, SQLite
from tests.soak.own.releases import DECLARATIONS, Release
from tests.support.receiver import Receiver

# What may fail a `migrate` under load, so that whoever deploys runs it again.
CONTENTION = ("deadlock detected", "database is locked", "lock timeout")


class Site:
    def __init__(self, stack, database):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        self.log = stack.enter_context((self.folder / "log").open("a", buffering=1))
        if database == "sqlite":
            self.database = SQLite(self.folder)
        else:
            self.database = PostgreSQL(stack, is_pooled=database == "pgbouncer")
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = listener.getsockname()[1]
        self.receiver = stack.enter_context(Receiver())
        self.releases = []
        for edition in range(len(DECLARATIONS)):
            release = Release(edition, self.folder, self.database.settings, listener, self.log)
            stack.callback(release.close)
            self.releases.append(release)
        self.running, self.changing = [self.releases[0]], threading.RLock()
        # The roles that are not to be started for now.
        self.resting = set()
        # The declaration that `migrate` last installed, and until when each may have been.
        self.installed, self.installed_until = "narrow", {}
        # The editions that have run `migrate`, so that the engine knows them for earlier code.
        self.migrated = set()
        self.cast([])

    def open(self):
        [first] = self.running
        self.migrate(first)
        webhook = ("webhook", "add", "shop", self.receiver.url, "--scope", "customer=0")
        for job in (("write", "fill"), ("manage", *webhook)):
            assert not (failure := first.run(*job)), failure
        self.supervise()

    def note(self, text):
        print(f"{time.monotonic():.3f} == {text}", file=self.log)

    def cast(self, spells):
        """See shop/trouble.py."""
        self.spells = [spell for spell in spells if spell["until"] > time.monotonic()]
        (draft := self.folder / "spells.new").write_text(json.dumps(self.spells))
        draft.replace(self.folder / "spells")

    def supervise(self):
        with self.changing:
            for release in self.running:
                release.start(self.resting)

    def rest(self, *roles):
        with self.changing:
            self.resting.update(roles)
            for release in self.running:
                release.stop(*roles)

    def wake(self, *roles):
        with self.changing:
            self.resting.difference_update(roles)
            self.supervise()

    def stop(self, index, *roles):
        with self.changing:
            self.running[index].stop(*roles)

    def fitting(self):
        """The running releases that have the installed declaration."""
        return [it for it in self.running if it.declaration == self.installed]

    def start(self, release):
        self.note(f"start {release.edition}")
        with self.changing:
            self.running.append(release)
            release.start(self.resting)

    def retire(self, release):
        self.note(f"retire {release.edition}")
        with self.changing:
            self.running.remove(release)
            release.stop()

    def expect(self, release):
        """From now on, its declaration may be the installed one."""
        self.installed_until[release.declaration] = math.inf

    def manage(self, release, *arguments):
        self.note(f"{release.edition} runs {' '.join(arguments)}")
        for _ in range(20):
            if not (failure := release.run("manage", *arguments)):
                return
            if not any(text in failure for text in CONTENTION):
                break
            self.note(f"again, after {failure[-300:]}")
        raise AssertionError(f"Release {release.edition} could not {arguments[0]}: {failure}")

    def migrate(self, release):
        self.expect(release)
        self.manage(release, "migrate")
        self.installed = release.declaration
        self.migrated.add(release.edition)
        for other in self.installed_until.keys() - {self.installed}:
            self.installed_until[other] = min(self.installed_until[other], time.monotonic())

    def logs(self):
        """Without the frames of tracebacks, since most are those of the spells."""
        lines = (self.folder / "log").read_text(errors="replace").splitlines()
        return "\n".join(line for line in lines if line and not line.startswith((" ", "Traceback")))
