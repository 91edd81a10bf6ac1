"""Runs manage.py in a fork of a process that has imported the libraries already.

That halves the time of each of the tests' many commands. The project itself, its settings and
its exit are as in a new process.
"""

import atexit
import gc
import json
import os
import queue
import runpy
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

# None of these reads a setting or the environment when it is imported.
LIBRARIES = [
    "asyncio",
    "cryptography.x509",
    "dj_database_url",
    "dns.resolver",
    "filelock",
    "jwt",
    "orjson",
    "psycopg",
    "pygments",
    "requests",
    "sqlparse",
    "typeid",
    "yaml",
    "django.contrib.admin",
    "django.contrib.postgres.fields",
    "django.core.management.commands.migrate",
    "django.core.management.commands.shell",
    "django.db.backends.postgresql.base",
    "django.db.backends.sqlite3.base",
    "django.db.migrations",
    "django.template.defaultfilters",
    "django.test",
    "django.views.generic",
]

# Benchmarks and soaks leave it off, since they measure and kill real processes.
is_enabled = False
_idle = queue.SimpleQueue()


def run(command, env, cwd=None, input=""):
    """Like `subprocess.run`, with text that is captured."""
    is_plain = command[0] == sys.executable and command[1].endswith(".py")
    if not (is_enabled and is_plain) or "LD_PRELOAD" in env:
        options = {"capture_output": True, "text": True}
        return subprocess.run(command, env=env, cwd=cwd, input=input, **options)
    try:
        server = _idle.get_nowait()
    except queue.Empty:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        server = subprocess.Popen([sys.executable, "-P", "-E", __file__], **pipes)
        atexit.register(server.communicate)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("in", "out", "err")]
        for file, text in zip(files, (input, "", ""), strict=True):
            file.write_text(text)
        job = [command[1:], env, str(cwd or Path.cwd()), list(map(str, files))]
        print(json.dumps(job), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        _idle.put(server)
        return subprocess.CompletedProcess(command, status, *(it.read_text() for it in files[1:]))


def serve():
    """Returns a job in each child, and None in the server once its input has ended."""
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    while line := sys.stdin.readline():
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def work(arguments, env, cwd, files):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, file in enumerate(files):
        os.dup2(opened := os.open(file, os.O_RDWR | os.O_APPEND), number)
        os.close(opened)
    script, more = Path(arguments[0]).resolve(), env.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0], sys.argv = [str(script.parent), *filter(None, more)], arguments
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__" and (job := serve()):
    work(*job)
