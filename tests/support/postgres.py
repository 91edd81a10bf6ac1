"""A throwaway PostgreSQL. `python -m tests.support.postgres COMMAND` runs a command against one."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.programs import program
from tests.support.services import children, running
from tests.support.waiting import free_port

# PostgreSQL refuses to run as root.
OWNER = "postgres" if os.geteuid() == 0 else None
POOLER = """
[databases]
* = host=127.0.0.1 port={server}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users
pool_mode = transaction
server_round_robin = 1
server_login_retry = 1
max_client_conn = 3000
"""


class Cluster:
    def __init__(self, folder, durable, settings=()):
        self.folder, self.data = folder, folder / "data"
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.options = f"-p {self.port} -k {folder} -h 127.0.0.1 -N 300 {'' if durable else '-F'}"
        self.options += "".join(f" -c {setting}" for setting in settings)
        self.environment = dict(os.environ)

    def run(self, name, *arguments, check=True):
        command = [program(name), *map(str, arguments)]
        done = subprocess.run(
            command,
            user=OWNER,
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stderr

    def start(self):
        """Unless it is running. pg_ctl's own waiting fails once the clock has been set back."""
        options = ("-D", self.data, "-o", self.options, "-l", self.folder / "log")
        for _ in range(600):
            if self.is_ready():
                return
            self.run("pg_ctl", "start", "--no-wait", *options, check=False)
            time.sleep(0.1)
        raise AssertionError((self.folder / "log").read_text(errors="replace")[-3000:])

    def is_ready(self):
        return subprocess.run([program("pg_isready"), "-qd", self.url]).returncode == 0

    def stop(self, mode="fast"):
        self.run("pg_ctl", "stop", "-D", self.data, "-m", mode, check=False)

    def signal(self, number):
        """To the postmaster and each of its children."""
        with suppress(FileNotFoundError, ProcessLookupError):
            pid = int((self.data / "postmaster.pid").read_text().split()[0])
            os.kill(pid, number)
            for child in children(pid):
                with suppress(ProcessLookupError):
                    os.kill(child, number)

    @contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def copy(self):
        """Its files as they are now, for `become_standby`."""
        shutil.rmtree(self.folder / "copy", ignore_errors=True)
        self.run("pg_basebackup", "-d", self.url, "-D", "copy", "--checkpoint=fast", "--no-sync")

    def become_standby(self):
        """As if its address now led to a standby that had got no further than the copy."""
        self.stop("immediate")
        shutil.rmtree(self.data)
        (self.folder / "copy").rename(self.data)
        (self.data / "standby.signal").touch()
        self.start()

    def promote(self):
        self.run("pg_ctl", "promote", "-D", self.data)

    @contextmanager
    def pooler(self, *roles):
        """The URL of a PgBouncer in transaction mode, which takes its connections in turn."""
        port = free_port()
        (self.folder / "users").write_text("".join(f'"{it}" ""\n' for it in ("postgres", *roles)))
        (self.folder / "pooler.ini").write_text(POOLER.format(server=self.port, port=port))
        command = [program("pgbouncer"), "--quiet", "pooler.ini"]
        with running(command, port, user=OWNER, cwd=self.folder):
            yield self.url.replace(str(self.port), str(port))


@contextmanager
def cluster(durable=False, settings=(), parent=None):
    new = Cluster(Path(tempfile.mkdtemp(prefix="feedsite-pg-", dir=parent)), durable, settings)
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
