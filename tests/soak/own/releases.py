"""The versions of the project's code, each with a warm process that forks its jobs."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tests.support.environment import ROOT, clean_environment

# By edition. "wide" has a column that "narrow" lacks, and "listed" also names its `fields`.
DECLARATIONS = ["narrow", "narrow", "wide", "wide", "listed"]
ROLES = {"server": ["serve"], "upkeep": ["upkeep"], "writer": ["write", "write_for_ever"]}


class Job:
    def __init__(self, pid, output):
        # Unlike a pid, this never comes to mean another process.
        self.handle, self.output = os.pidfd_open(pid), output
        self.threads = Path(f"/proc/{pid}/task")

    def has_ended(self, seconds=0):
        poll = select.poll()
        poll.register(self.handle, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def is_stopped(self):
        with suppress(FileNotFoundError, ProcessLookupError):
            return all("(stopped)" in (it / "status").read_text() for it in self.threads.iterdir())

    def signal(self, number):
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.handle, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.has_ended(60)
        os.close(self.handle)

    def failure(self, seconds=120):
        """Kills it if it takes longer. Returns what it printed, unless it succeeded."""
        self.has_ended(seconds)
        self.kill()
        text = self.output.read_text()
        return None if text.endswith("done\n") else text or "It did not end."


class Release:
    def __init__(self, edition, folder, database, listener, log):
        self.edition, self.declaration = edition, DECLARATIONS[edition]
        self.folder, self.jobs = folder / f"release-{edition}", {}
        self.forking = threading.Lock()
        self._copy_code()
        given = {"edition": edition, "declaration": self.declaration, "folder": str(folder)}
        given |= {"database": database, "listener": listener.fileno()}
        self.process = subprocess.Popen(
            [sys.executable, "warm.py"],
            cwd=self.folder,
            env=clean_environment(
                PYTHONPATH=ROOT, DJANGO_SETTINGS_MODULE="settings", SOAK=json.dumps(given)
            ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )

    def _copy_code(self):
        without = ["__pycache__", *["0002_*"] * (self.declaration == "narrow")]
        project = Path(__file__).with_name("project")
        shutil.copytree(project, self.folder, ignore=shutil.ignore_patterns(*without))
        feeds = self.folder / "shop/feeds.py"
        feeds.write_text(feeds.read_text().replace("EDITION = 0", f"EDITION = {self.edition}"))

    def fork(self, job, *arguments, output=None):
        if output:
            output.write_text("")
        order = json.dumps([job, arguments, output], default=str)
        with self.forking:
            print(order, file=self.process.stdin, flush=True)
            pid = self.process.stdout.readline()
            assert pid, f"Release {self.edition} did not start."
            return Job(int(pid), output)

    def run(self, job, *arguments, seconds=120):
        """None, or why it failed."""
        return self.fork(job, *arguments, output=self.folder / "output").failure(seconds)

    def start(self, resting):
        """Whatever is not running, as a supervisor would."""
        for role, job in ROLES.items():
            if role in self.jobs and self.jobs[role].has_ended():
                self.stop(role)
            if role not in self.jobs and role not in resting:
                self.jobs[role] = self.fork(*job)

    def stop(self, *roles):
        for role in roles or ROLES:
            if job := self.jobs.pop(role, None):
                job.kill()

    def close(self):
        self.stop()
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
