"""Thousands of waiting connections. An asyncio client would be slower than the server."""

import resource
import select
import socket
import time

# What every event has, and no empty page.
NEWS = b'"sequence"'


class Crowd:
    def __init__(self, port, paths):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self.poller, self.sockets = select.epoll(), {}
        for number, path in enumerate(paths):
            client = socket.create_connection(("127.0.0.1", port))
            client.sendall(
                f"GET {path} HTTP/1.1\r\nHost: x\r\nAccept: text/event-stream\r\n\r\n".encode()
            )
            self.poller.register(client, select.EPOLLIN)
            self.sockets[client.fileno()] = client
            if number % 200 == 0:
                time.sleep(0.02)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.poller.close()
        for client in self.sockets.values():
            client.close()

    def told(self, seconds=0):
        """The connections that have just been sent news."""
        ready = (self.sockets[number] for number, _ in self.poller.poll(seconds, len(self.sockets)))
        return [client for client in ready if NEWS in client.recv(65536)]

    def time_until_told(self, write, quiet=0.5, patience=40):
        """From sending the write until the last connection has its event."""
        while self.poller.poll(quiet):
            assert not self.told()
        started, left = time.perf_counter(), set(self.sockets.values())
        write()
        while left:
            assert time.perf_counter() - started < patience, f"{len(left)} were never told"
            left.difference_update(self.told(1))
        return time.perf_counter() - started
