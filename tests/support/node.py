"""A real Feedsite in processes of its own, driven from outside."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import httpx
import psycopg

from tests.support import fork_server
from tests.support.environment import ROOT, clean_environment
from tests.support.services import children
from tests.support.waiting import eventually, free_port, listening

MANAGE = [sys.executable, str(ROOT / "manage.py")]
COPIED_PASSWORD = "from-the-template"
PATCHED = """
import django, gc, os
gc.set_threshold(20_000)
os.environ["DJANGO_SETTINGS_MODULE"] = "feedsite.settings"
django.setup()
%s
from feedsite.cli import main
main()
"""


class Node:
    manage = MANAGE

    def __init__(self, folder, database_url=None, **variables):
        folder.mkdir(parents=True, exist_ok=True)
        self.data = folder / "data"
        self.log = folder / "log"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.variables = {
            "FEEDSITE_DATA_DIR": self.data,
            "FEEDSITE_RATE_LIMITS": "off",
            "DATABASE_URL": database_url,
            **variables,
        }
        self.process = None
        self.http = httpx.Client(
            base_url=self.url,
            timeout=60,
            trust_env=False,
            verify=False,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def environment(self):
        return clean_environment(**self.variables)

    def patch(self, code):
        """Run this in the server before it starts, to shorten a wait that is no setting."""
        self.manage = [
            sys.executable,
            "-c",
            f"import sys; sys.path[0] = {str(ROOT)!r}{PATCHED % code}",
        ]
        return self

    def start(self, *arguments, **options):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self.manage, "serve", "--port", str(self.port), *map(str, arguments)],
                env=self.environment(),
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        eventually(lambda: listening(self.port) or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self, statuses=(0,)):
        self.process.terminate()
        assert self.process.wait(30) in statuses, self.log.read_text()[-5000:]
        self.process = None

    def kill(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            eventually(lambda: not listening(self.port))
            self.process = None

    def run(self, *arguments, input="", check=True):
        command = [*self.manage, *map(str, arguments)]
        done = fork_server.run(command, self.environment(), input=input)
        assert not check or done.returncode == 0, done.stderr
        return done

    def python(self, code, **options):
        return self.run("shell", "--no-imports", "--command", code, **options)

    def directory(self, *arguments):
        return json.loads(self.run("directory", *arguments).stdout)

    def webhook(self, *arguments):
        return json.loads(self.run("webhook", *arguments).stdout)

    def sql(self, statement):
        url = self.variables["DATABASE_URL"]
        if url:
            database = psycopg.connect(url, autocommit=True)
        else:
            database = sqlite3.connect(self.sqlite_file, timeout=30, isolation_level=None)
        with closing(database):
            cursor = database.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def workers(self):
        return children(self.process.pid)

    @property
    def sqlite_file(self):
        return self.data / "feedsite.sqlite3"

    @property
    def password(self):
        shown = re.search(r"shown once: (\w+)", self.log.read_text())
        return shown[1] if shown else COPIED_PASSWORD

    def connect(self):
        """To its database, with a transaction that the caller ends."""
        if url := self.variables["DATABASE_URL"]:
            return closing(psycopg.connect(url))
        return closing(sqlite3.connect(self.sqlite_file, timeout=30))

    def epochs(self):
        return self.sql("SELECT count(*) FROM changes_epoch")[0][0]

    def epoch(self):
        return self.sql("SELECT token FROM changes_epoch ORDER BY id DESC")[0][0]

    def log_in(self, password):
        self.http.get("/admin/login/")
        form = {"username": "admin", "password": password}
        form["csrfmiddlewaretoken"] = self.http.cookies["csrftoken"]
        return self.http.post("/admin/login/", data=form).status_code == 302

    def get(self, path, **params):
        return self.http.get(path, params=params or None)

    def register(self, label=""):
        key = self.http.post("/register", json={"label": label}).json()["key"]
        return {"Authorization": f"Bearer {key}"}

    def post(self, auth, body="text", **fields):
        response = self.http.post("/notes", json={"body": body, **fields}, headers=auth)
        assert response.status_code == 201, response.text
        return response.json()

    def items(self, **params):
        """Everything that /changes holds, and the cursor after it."""
        found = []
        while True:
            page = self.get("/changes", **params).raise_for_status().json()
            found += page["items"]
            params["since"] = page["next_cursor"]
            if not page["has_more"]:
                return found, page["next_cursor"]
