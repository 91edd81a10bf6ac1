"""A throwaway PostgreSQL. `python -m tests.support.postgres COMMAND` runs a command against one."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.programs import program
from tests.support.waiting import free_port

# PostgreSQL refuses to run as root.
OWNER = "postgres" if os.geteuid() == 0 else None


class Cluster:
    def __init__(self, folder, durable):
        self.folder, self.data = folder, folder / "data"
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.options = f"-p {self.port} -k {folder} -h 127.0.0.1 -N 300 {'' if durable else '-F'}"

    def run(self, name, *arguments, check=True):
        command = [program(name), *map(str, arguments)]
        done = subprocess.run(command, user=OWNER, cwd=self.folder, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr

    def start(self):
        self.run("pg_ctl", "start", "-D", self.data, "-o", self.options, "-l", self.folder / "log")

    def stop(self, mode="fast"):
        self.run("pg_ctl", "stop", "-D", self.data, "-m", mode, check=False)


@contextmanager
def cluster(durable=False):
    new = Cluster(Path(tempfile.mkdtemp(prefix="feedsite-pg-")), durable)
    try:
        if OWNER:
            shutil.chown(new.folder, OWNER)
        new.run("initdb", "-NA", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", new.data)
        new.start()
        yield new
    finally:
        new.stop("immediate")
        shutil.rmtree(new.folder)


if __name__ == "__main__":
    with cluster() as server:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"DATABASE_URL": server.url}))
