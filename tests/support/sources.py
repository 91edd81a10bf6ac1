"""A snapshot feed in memory, for mirrors. It pages as `changes.log.reading` does."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from changes.client import Expired, Page, exact_json


class Source:
    source = "a feed"

    def __init__(self, limit=3):
        self.limit, self.lock = limit, threading.RLock()
        # `places` has the position of each record's latest event, in order.
        self.epoch, self.log, self.places = 0, [], {}
        self.before_read = lambda cursor: None

    @property
    def records(self):
        with self.lock:
            return {key: self.log[at - 1]["data"] for key, at in self.places.items()}

    def put(self, *ids, **data):
        for id in ids:
            self.append(id, "updated", data or {"at": len(self.log)})

    def delete(self, *ids):
        for id in ids:
            self.append(id, "deleted", None)

    def append(self, id, change, data):
        with self.lock:
            record = {"type": "t", "id": str(id)}
            self.log.append({"id": len(self.log), "record": record, "change": change, "data": data})
            self.places.pop(("t", str(id)), None)
            if change != "deleted":
                self.places["t", str(id)] = len(self.log)

    def restore(self, *ids):
        """A new epoch, whose positions start again and whose only records are these."""
        with self.lock:
            self.epoch, self.log, self.places = self.epoch + 1, [], {}
            self.put(*ids, epoch=self.epoch)

    def read(self, cursor):
        self.before_read(cursor)
        with self.lock:
            head = len(self.log)
            start = f"{self.epoch}.{head}.0" if cursor == "snapshot" else cursor
            epoch, position, *place = map(int, start.split("."))
            if epoch != self.epoch:
                raise Expired("Another epoch.")
            if not place:
                events = self.log[position : position + self.limit]
                return Page(
                    events, f"{epoch}.{position + len(events)}", position + len(events) < head
                )
            left = [at for at in self.places.values() if place[0] < at <= position]
            events = [self.log[at - 1] for at in left[: self.limit]]
            if left[self.limit :]:
                return Page(events, f"{epoch}.{position}.{left[self.limit - 1]}", True)
            return Page(events, f"{epoch}.{position}", position < head)


@contextmanager
def served(source):
    """Its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                cursor = dict(parse_qsl(urlsplit(self.path).query)).get("cursor", "snapshot")
                status, body = 200, vars(source.read(cursor)) | {"poll_after_seconds": 0}
            except Expired as expired:
                status, body = 410, {"message": str(expired), "next_cursor": "head"}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(exact_json.dumps(body))

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # Its clients are killed.
        server.handle_error = lambda *args: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/feed"
        finally:
            server.shutdown()
