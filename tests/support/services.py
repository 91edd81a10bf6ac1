"""Other servers, on loopback, for as long as a test needs them."""

import re
import select
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from redis import Redis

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
def redis_server(folder, *options, port=None):
    """Gives its port."""
    port = port or free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with running([*command, *options], port, cwd=folder):
        yield port


@contextmanager
def redis_cluster(folder):
    """Gives the ports of two nodes. The second has all the keys."""
    with ExitStack() as stack:
        buses, ports = [free_port(), free_port()], []
        for bus in buses:
            options = ("--cluster-enabled", "yes", "--cluster-config-file", bus)
            ports.append(stack.enter_context(redis_server(folder, *options, "--cluster-port", bus)))
        first, second = nodes = [stack.enter_context(Redis("127.0.0.1", it)) for it in ports]
        second.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        first.execute_command("CLUSTER", "MEET", "127.0.0.1", ports[1], buses[1])
        eventually(lambda: all(it.cluster("info")["cluster_state"] == "ok" for it in nodes))
        yield ports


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
    """Passes connections on to a port, with a delay.

    A muted connection stays open and silent for good: neither end hears even of the other's end.
    """

    daemon_threads, block_on_close = True, False

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.port = target, self.server_address[1]
        self.delay, self.open, self.muted = 0, set(), set()
        # While this is set, each new connection is muted too.
        self.is_cut = False
        # The connection that next sends these bytes is muted after them.
        self.last_words = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def mute_all(self):
        self.muted |= {it for it in list(self.open) if it.fileno() >= 0}

    def drop_muted(self):
        for client in list(self.muted):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            self.muted.discard(client)

    def finish_request(self, client, address):
        self.open.add(client)
        if self.is_cut:
            self.muted.add(client)
        with ExitStack() as stack:
            with suppress(OSError):
                server = stack.enter_context(socket.create_connection(("127.0.0.1", self.target)))
                self._pass_on(client, server)
            while client in self.muted:
                time.sleep(0.1)

    def _pass_on(self, client, server):
        (poller := select.poll()).register(client, select.POLLIN)
        poller.register(server, select.POLLIN)
        for it in (client, server):
            it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            is_request = poller.poll()[0][0] == client.fileno()
            source, target = (client, server) if is_request else (server, client)
            if not (data := source.recv(65536)):
                return
            time.sleep(self.delay)
            if client not in self.muted:
                target.sendall(data)
                if is_request and self.last_words and self.last_words in data:
                    self.last_words = None
                    self.muted.add(client)

    def __exit__(self, *error):
        self.drop_muted()
        self.shutdown()
        super().__exit__(*error)


def megabytes(process, measure="VmRSS"):
    return (
        int(re.search(rf"{measure}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])
        / 1024
    )
