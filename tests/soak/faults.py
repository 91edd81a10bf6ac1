"""Each method is one kind of bad day."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import psycopg

from tests.soak.checker import History
from tests.support.programs import program
from tests.support.services import filled

ANYWHERE = [
    *("kill_worker", "kill_worker", "freeze_worker", "kill_server", "stop_server"),
    *("kill_follower", "fail_receiver", "rotate", "step_clock", "step_clock", "restore"),
]
ON_SQLITE = ["lock_database", "replace_file", "revert_machine"]
ON_POSTGRESQL = [
    *("crash_database", "restart_database", "freeze_database"),
    *("end_connections", "fail_over", "load_dump"),
]


class Faults:
    def __init__(self, site, clients, checker, dice):
        self.site, self.clients, self.checker, self.dice = site, clients, checker, dice
        self.menu = ANYWHERE + (ON_POSTGRESQL if site.server else ON_SQLITE)
        self.menu += ["fill_disk"] * bool(site.disk)

    @property
    def node(self):
        return self.dice.choice(self.site.nodes)

    def pause(self):
        time.sleep(self.dice.uniform(0.3, 1.5))

    def kill_worker(self):
        with suppress(IndexError, ProcessLookupError):
            os.kill(self.dice.choice(self.node.workers()), signal.SIGKILL)

    def freeze_worker(self):
        with suppress(IndexError, ProcessLookupError):
            os.kill(worker := self.dice.choice(self.node.workers()), signal.SIGSTOP)
            self.pause()
            os.kill(worker, signal.SIGCONT)

    def kill_server(self):
        self.node.kill()

    def stop_server(self):
        # Its exit status is 1 if a worker has only just been killed.
        self.node.stop(statuses=(0, 1))

    def kill_follower(self):
        for client in (self.clients.follower, self.clients.mirror):
            client.kill(), client.start()

    def fail_receiver(self):
        self.clients.receiver.script.append(
            self.dice.choice([500, "endless", (302, ("Location", "/"))])
        )

    def rotate(self):
        self.node.run("rotate_epoch", "--reason", "soak", "--no-input")

    def step_clock(self):
        self.site.shift_clock(self.dice.choice([0, 0, -5, 5, -3600, 3600, 400 * 86400]))

    def fill_disk(self):
        with filled(self.site.disk):
            self.pause(), self.pause()

    def restore(self):
        node, backup = self.node, self.site.folder / "backup"
        node.run("backup", backup)
        self.pause()
        kept = re.search("replaced is in (.+)", node.run("restore", backup, "--no-input").stdout)[1]
        self.checker.restored(History.of_file(kept), History.of_file(backup))
        os.unlink(kept)  # noqa: PTH108

    def lock_database(self):
        with self.node.connect() as holder:
            holder.execute("BEGIN IMMEDIATE")
            self.pause()

    def replace_file(self):
        node, copy = self.node, self.site.folder / "copy.sqlite3"
        copy.unlink(missing_ok=True)
        node.sql(f"VACUUM INTO '{copy}'")
        self.pause()
        node.kill()
        old = History(node.sql)
        for file in node.data.glob("feedsite.sqlite3*"):
            file.unlink()
        shutil.copyfile(copy, node.sqlite_file)
        self.checker.restored(old, History(node.sql))

    def revert_machine(self):
        """The data folder and the clock go back too, so that nothing tells of the restore."""
        node, copy, began = self.node, self.site.folder / "machine", time.time()
        node.kill()
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(node.data, copy)
        self.site.shift_clock(0)
        self.site.heal()
        self.pause()
        node.kill()
        old = History(node.sql)
        # In place, since a machine's snapshot keeps its inodes.
        for path in sorted(node.data.rglob("*"), reverse=True):
            if not (copy / path.relative_to(node.data)).exists():
                path.rmdir() if path.is_dir() else path.unlink()
        shutil.copytree(copy, node.data, dirs_exist_ok=True)
        self.site.shift_clock(round(began - time.time()))
        self.checker.restored(old, History(node.sql), with_data_folder=True)

    def crash_database(self):
        self.site.server.stop("immediate")

    def restart_database(self):
        self.site.server.stop("fast")

    def freeze_database(self):
        with self.site.server.frozen():
            time.sleep(self.dice.choice([1, 1, 2, 7]))

    def end_connections(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.site.url) as database:
            database.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE backend_type = 'client backend' AND pid != pg_backend_pid()"
            )

    def fail_over(self):
        """To a standby that is behind, and at first not promoted."""
        server = self.site.server
        server.copy()
        self.pause()
        with self.site.frozen():
            old = self.history()
            server.become_standby()
        self.pause()
        self.checker.restored(old, self.history())
        server.promote()

    def load_dump(self):
        server, dump = self.site.server, self.site.folder / "dump"
        subprocess.run([program("pg_dump"), "-Fc", "-f", dump, server.url], check=True)
        self.pause()
        with self.site.frozen():
            self.end_connections()
            old = self.history()
            subprocess.run([program("pg_restore"), "--clean", "-d", server.url, dump], check=True)
            self.checker.restored(old, self.history())

    def history(self):
        with psycopg.connect(self.site.server.url) as database:
            return History(lambda query: database.execute(query).fetchall())
