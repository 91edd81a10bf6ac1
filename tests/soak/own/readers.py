"""Readers that follow the feeds as the manual says, and check each event as it comes."""

import json
import re
import time
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlencode

TOKEN = re.compile(r"text-(\d)-(\w+)")


class Reader:
    TIMEOUT = 60

    def __init__(self, checker):
        self.checker, self.site = checker, checker.site

    def get(self, path, **query):
        """The status and the body. The status is 0 if the server was killed."""
        http = HTTPConnection("127.0.0.1", self.site.port, timeout=self.TIMEOUT)
        try:
            http.request("GET", f"/{path}?{urlencode(query)}")
            response = http.getresponse()
            status, body = response.status, response.read()
            self.checker.statuses[status] += 1
            if status not in (200, 410, 503) and path in ("shop", "ledger"):
                self.report(f"got {status} for {query}")
            return status, json.loads(body)
        except (OSError, HTTPException, ValueError):
            return 0, None
        finally:
            http.close()

    def report(self, problem):
        self.checker.report(f"{self} {problem}")


class Copier(Reader):
    """Keeps a copy of the snapshot feed, or of one customer's part."""

    def __init__(self, checker, customer=None, limit=100):
        super().__init__(checker)
        self.customer, self.cursor, self.copy = customer, "snapshot", {}
        self.query = {"limit": limit} | ({} if customer is None else {"customer": customer})
        # It is past the events that hid the first so many of the checker's texts, and these.
        self.horizon, self.hidden = len(checker.hidden), set()

    def __str__(self):
        return f"The reader of {'the shop' if self.customer is None else self.customer}"

    def read(self):
        """One page. True if it is now at the head."""
        horizon = len(self.checker.hidden)
        status, page = self.get("shop", cursor=self.cursor, **self.query)
        if status == 410:
            self.report(f"was told to resync: {page}")
        if status != 200:
            return False
        for event in page["events"]:
            self.take(event)
        self.cursor = page["next_cursor"]
        if not page["has_more"]:
            self.horizon = horizon
        return not page["has_more"]

    def take(self, event):
        key, data = "{type} {id}".format(**event["record"]), event["data"] or {}
        tokens = set(TOKEN.findall(json.dumps(event)))
        owners = {int(owner) for owner, _ in tokens} | {data.get("customer", self.customer)}
        if self.customer is not None and owners != {self.customer}:
            self.report(f"got another customer's data: {event}")
        if data and self.checker.is_by_outdated_code(data):
            self.report(f"got a write that outdated code described: {event}")
        if event["change"] == "deleted":
            tokens -= set(TOKEN.findall(json.dumps(self.copy.pop(key, None))))
        else:
            self.copy[key] = data
        for _, text in tokens:
            if self.checker.is_hidden(text, self.horizon, text in self.hidden):
                self.report(f"got a hidden text: {event}")
        if "hides" in data:
            self.hidden.add(data["hides"])
            self.checker.note_hidden(data["hides"], data["since"])

    def differences(self, shown):
        copy = dict(self.copy)
        wanted = {k: it for k, it in shown.items() if self.customer in (None, it["customer"])}
        return [
            f"{self} has {key} as {copy.get(key)}, not {wanted.get(key)}"
            for key in sorted(copy.keys() | wanted.keys())
            if copy.get(key) != wanted.get(key)
        ]


class Bookkeeper(Reader):
    """Follows the feed without a snapshot, and reloads the table after a 410."""

    def __init__(self, checker):
        super().__init__(checker)
        # By account: the step that it holds, and that of its last event.
        self.cursor, self.steps, self.last = None, {}, {}

    def __str__(self):
        return "The reader of the ledger"

    def read(self):
        status, page = self.get("ledger", **({"cursor": self.cursor} if self.cursor else {}))
        if status == 410:
            status, steps = self.get("accounts")
            if status == 200:
                self.cursor, self.steps = page["next_cursor"], steps
        elif status == 200:
            for event in page["events"]:
                self.take(event)
            self.cursor = page["next_cursor"]

    def take(self, event):
        id, step = str(event["data"]["id"]), event["data"]["step"]
        held = self.steps.get(id, -1)
        # After a deploy, a repair repeats the last step in the new function's words.
        if step < self.last.get(id, 0):
            self.report(f"got a step after step {self.last[id]}: {event}")
        if step > held + 1:
            self.report(f"missed the steps after {held}: {event}")
        self.steps[id], self.last[id] = max(held, step), step


class Watcher(Reader):
    """Follows a feed from its head, for a fault that checks what becomes of it."""

    # A server that is cut off takes a request and never answers.
    TIMEOUT = 2

    def __init__(self, checker, feed, **scope):
        super().__init__(checker)
        self.feed, self.scope, self.cursor = feed, scope, "now"
        self.resyncs, self.is_level = 0, False

    def __str__(self):
        return f"A watcher of the {self.feed} {self.scope or ''}".strip()

    def news(self):
        """The events of one page, if it gets one."""
        status, page = self.get(self.feed, cursor=self.cursor, limit=500, **self.scope)
        if status in (200, 410):
            self.cursor = page["next_cursor"]
        self.resyncs += status == 410
        self.is_level = status == 200 and not page["has_more"]
        return page["events"] if status == 200 else []

    def catch_up(self, seconds):
        deadline, events = time.monotonic() + seconds, self.news()
        while not self.is_level:
            assert time.monotonic() < deadline, f"{self} does not reach the head."
            time.sleep(0.05)
            events += self.news()
        return events
