"""A way to PostgreSQL that goes silent at a marked statement, as a lost network does."""

import re
import socket
import threading
from contextlib import suppress

# See project/trap.py.
MARK = re.compile(rb"/\* go silent (before|during|after) this \*/")
SHARE_SENT = {b"before": 0, b"during": 0.5, b"after": 1}


class Proxy:
    """While it is silent, every connection stays open, and neither end hears of the other."""

    def __init__(self, server_port):
        self.server_port, self.listener = server_port, socket.create_server(("127.0.0.1", 0))
        self.port, self.sockets = self.listener.getsockname()[1], []
        self.is_flowing, self.has_gone_silent = threading.Event(), threading.Event()
        self.is_flowing.set()
        self.acceptor = _started(self._accept)

    def resume(self):
        """What was held back arrives, however late."""
        self.is_flowing.set()

    def close(self):
        _end(self.listener)
        self.acceptor.join()
        _end(*self.sockets)
        self.resume()
        for it in (self.listener, *self.sockets):
            it.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                self.sockets.append(client := self.listener.accept()[0])
                server = socket.create_connection(("127.0.0.1", self.server_port))
                self.sockets.append(server)
                for it in (client, server):
                    it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _started(self._pass_on, _messages(client), client, server)
                _started(self._pass_on, _chunks(server), server, client)

    def _pass_on(self, pieces, source, target):
        with suppress(OSError):
            for piece in pieces:
                self.is_flowing.wait()
                # An error may quote the statement back.
                if not self.has_gone_silent.is_set() and (mark := MARK.search(piece)):
                    sent = round(len(piece) * SHARE_SENT[mark[1]])
                    self._go_silent(target, piece[:sent])
                    piece = piece[sent:]
                target.sendall(piece)
        self.is_flowing.wait()
        _end(source, target)

    def _go_silent(self, server, last_bytes):
        self.is_flowing.clear()
        self.has_gone_silent.set()
        server.sendall(last_bytes)
        self.is_flowing.wait()


def _messages(client):
    """Each has a letter and then its length, except those that open a connection."""
    with client.makefile("rb") as stream:
        while first := stream.read(1):
            start = first + stream.read(3 if first == b"\0" else 4)
            yield start + stream.read(max(int.from_bytes(start[-4:]) - 4, 0))


def _chunks(server):
    while chunk := server.recv(65536):
        yield chunk


def _end(*sockets):
    for it in sockets:
        with suppress(OSError):
            it.shutdown(socket.SHUT_RDWR)


def _started(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread
