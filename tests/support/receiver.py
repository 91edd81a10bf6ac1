"""A receiver of webhooks, on loopback."""

import json
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.waiting import eventually

LOOPBACK = {"FEEDSITE_WEBHOOK_NETWORKS": "127.0.0.0/8"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        answer = server.script.pop(0) if server.script else server.usually
        message = json.loads(body) | {
            "headers": dict(self.headers),
            "body": body,
            "path": self.path,
        }
        server.attempts.append(message)
        if answer == "hang":
            server.is_over.wait()
            return
        status, *headers = answer if isinstance(answer, tuple) else [answer]
        server.taken += [message] * (status in (204, "endless"))
        self.send_response(200 if status == "endless" else status)
        for header in headers if status == "endless" else [*headers, ("Content-Length", 0)]:
            self.send_header(*header)
        self.end_headers()
        while status == "endless":
            self.wfile.write(b"x" * 4096)

    def handle(self):
        with suppress(ConnectionError, ValueError, ssl.SSLError):
            super().handle()

    def log_message(self, *args):
        pass


class Receiver(ThreadingHTTPServer):
    """Answers by its script, and then as usual: a status and any headers, "hang" or "endless".

    Given a server's SSL context as `tls`, it speaks https.
    """

    def __init__(self, *script, usually=204, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.script, self.usually = list(script), usually
        self.attempts, self.taken, self.is_over = [], [], threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/hook;a=1?b=2"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def messages(self):
        """Those that it took, once each."""
        return list({it["headers"]["webhook-id"]: it for it in list(self.taken)}.values())

    def items(self):
        return [message["data"] for message in self.messages()]

    def has(self, items):
        eventually(lambda: len(self.messages()) >= len(items), 60)
        return self.items() == items

    def __exit__(self, *error):
        self.is_over.set()
        self.shutdown()
        super().__exit__(*error)
