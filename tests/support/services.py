"""Other servers, on loopback, for as long as a test needs them."""

import re
import select
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.programs import program
from tests.support.waiting import eventually, free_port, listening


@contextmanager
def running(command, port, **options):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    try:
        eventually(lambda: listening(port) or process.poll() is not None, 120)
        assert process.poll() is None, f"{command[0]} did not start"
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def redis_server(folder):
    """Gives its port."""
    port = free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with running(command, port, cwd=folder):
        yield port


def children(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


@contextmanager
def small_disk(megabytes):
    """A folder on a file system of its own. Only root can make one."""
    with tempfile.TemporaryDirectory() as folder:
        mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
        if subprocess.run(mount, capture_output=True).returncode:
            yield None
            return
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk):
    with (disk / "filler").open("wb", buffering=0) as filler:
        for size in (1 << 20, 4096):
            with suppress(OSError):
                while True:
                    filler.write(bytes(size))
    try:
        yield
    finally:
        (disk / "filler").unlink()


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port, with a delay. A connection that is muted stays silent."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.port = target, self.server_address[1]
        self.delay, self.open, self.muted = 0, set(), set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, client, address):
        self.open.add(client)
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as server:
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                time.sleep(self.delay)
                if client not in self.muted:
                    (server if source is client else client).sendall(data)

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


def megabytes(process, measure="VmRSS"):
    return (
        int(re.search(rf"{measure}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])
        / 1024
    )
