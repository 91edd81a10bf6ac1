"""A developer's own Django project `mysite`, with an app `shop`, in a folder."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import dj_database_url

from tests.support import fork_server
from tests.support.docs import code_blocks
from tests.support.environment import ROOT, clean_environment
from tests.support.waiting import eventually

# `.ci/floors` names one that has the oldest versions of the engine's libraries.
PYTHON = os.environ.get("PROJECT_PYTHON", sys.executable)


def handles_sigterm(pid):
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(caught, 16) >> signal.SIGTERM - 1 & 1


class Project:
    def __init__(self, folder, database_url, python=PYTHON, engine=ROOT):
        self.folder, self.database_url = folder, database_url
        self.environment = clean_environment(PYTHONPATH=engine)
        (folder / "shop/migrations").mkdir(parents=True)
        for package in ("shop", "shop/migrations"):
            (folder / package / "__init__.py").touch()
        self.command = [python, "-m", "django"]
        self.run("startproject", "mysite", ".")
        self.command = [python, "manage.py"]
        self.configure("INSTALLED_APPS += ['shop']; ALLOWED_HOSTS = ['*']")
        self.configure("PASSWORD_HASHERS = ['django.contrib.auth.hashers.MD5PasswordHasher']")
        if database_url:
            self.configure(f"DATABASES['default'] = {dj_database_url.parse(database_url)!r}")

    def run(self, *arguments, check=True):
        command = [*self.command, *map(str, arguments)]
        done = fork_server.run(command, self.environment, self.folder)
        assert not check or (done.returncode, "WARNINGS" in done.stderr) == (0, False), done.stderr
        return done

    @contextmanager
    def upkeep(self, **variables):
        """Its log is `log`. It must end with status 0, unless the caller has killed it."""
        command, environment = [*self.command, "upkeep"], self.environment | variables
        with (
            (self.folder / "log").open("a") as log,
            subprocess.Popen(command, cwd=self.folder, env=environment, stderr=log) as process,
        ):
            try:
                yield process
                # Until Django has loaded the command, SIGTERM would just kill it.
                eventually(lambda: process.poll() is not None or handles_sigterm(process.pid))
            finally:
                process.terminate()
        assert process.returncode in (0, -9), (process.returncode, self.log)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def python(self, code):
        """What the code prints, as JSON."""
        return json.loads(self.run("shell", "--no-imports", "--command", code).stdout or "null")

    def append(self, name, code):
        with (self.folder / name).open("a") as file:
            file.write(f"\n{code}\n")

    def configure(self, code):
        self.append("mysite/settings.py", code)

    def add(self, blocks):
        """Code from a page of the manual. Each block begins by naming its file."""
        for block in blocks:
            code = block.partition("# On SQLite only")[0] if self.database_url else block
            self.append(block.split()[1], code)
        return self


def manual():
    """The blocks of docs/engine/own-models.md that make up its project, the models first."""
    return [
        block for block in code_blocks("engine/own-models.md", "python") if block.startswith("# ")
    ]
