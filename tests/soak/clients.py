"""Writers and readers that behave as the manual tells them to, and remember what they were told."""

import itertools
import json
import random
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress

import httpx
from httpx_sse import connect_sse

from tests.support.environment import clean_environment
from tests.support.receiver import Receiver

TOPICS = ("t0", "t1", "t2")


class Clients:
    def __init__(self, site, seed):
        self.site, self.seed = site, seed
        self.http = httpx.Client(
            trust_env=False, timeout=20, limits=httpx.Limits(max_keepalive_connections=0)
        )
        self.writing, self.reading = threading.Event(), threading.Event()
        self.statuses = Counter()
        # The type and id of each write that was acknowledged.
        self.acknowledged = set()
        self.readers = [
            Pager(self, limit=500),
            Pager(self, limit=200, wait=2),
            Pager(self, limit=100, topic="t1", wait=2),
            Pager(self, limit=61, topic="t2"),
            Streamer(self),
            Streamer(self, topic="t0"),
        ]
        self.follower, self.mirror, self.receiver = Follower(site), Mirror(site), Receiver()

    def ask(self, method, path, **options):
        """The status and the body, or None if no answer came."""
        try:
            answer = self.http.request(method, random.choice(self.site.nodes).url + path, **options)
        except httpx.TransportError as error:
            self.statuses[type(error).__name__] += 1
            return None, None
        self.statuses[answer.status_code] += 1
        return answer.status_code, answer.json()

    def start(self):
        self.writing.set(), self.reading.set()
        keys = [self.site.nodes[0].register() for _ in range(3)]
        self.site.nodes[0].webhook("add", "notes", self.receiver.url)
        self.writers = [_started(self.write, number, key) for number, key in enumerate(keys)]
        self.threads = [_started(reader.read) for reader in self.readers]
        self.follower.start(), self.mirror.start()

    def finish(self):
        for event, threads in [(self.writing, self.writers), (self.reading, self.threads)]:
            event.clear()
            for thread in threads:
                thread.join(120)
        self.follower.finish(), self.mirror.finish()

    def abort(self):
        self.writing.clear(), self.reading.clear()
        self.follower.kill(), self.mirror.kill()
        self.receiver.__exit__()
        self.http.close()

    def write(self, number, auth):
        dice, mine = random.Random(f"{self.seed} {number}"), []
        for count in itertools.takewhile(lambda _: self.writing.is_set(), itertools.count()):
            kind, path = "note", "/notes"
            body = {"body": f"text {number} {count}", "topic": dice.choice(TOPICS)}
            if mine and (roll := dice.random()) < 0.35:
                # Also old ones, which backups hold.
                note = mine.pop(dice.randrange(len(mine)))
                kind, path = "withdrawal", f"/notes/{note['id']}/withdraw"
                if roll < 0.1:
                    kind, path = "report", f"/notes/{note['id']}/reports"
                    body = {"revision": note["revision"], "outcome": "worked"}
            headers, status = auth | {"Idempotency-Key": str(count)}, None
            while status is None or status >= 500:
                status, answer = self.ask("POST", path, json=body, headers=headers)
                time.sleep(0.1)
            if status < 300:
                self.acknowledged.add((kind, answer["id"]))
                mine += [answer] * (kind == "note")


class Pager:
    def __init__(self, clients, **params):
        self.clients, self.params = clients, params
        # The sequence, type and id of each event, with a new list after each 410.
        self.runs = [[]]
        self.is_done = False

    def read(self):
        params = dict(self.params)
        while not self.is_done:
            is_last = not self.clients.reading.is_set()
            status, page = self.clients.ask("GET", "/changes", params=params)
            if status == 410:
                params = dict(self.params)
                self.runs.append([])
            elif status == 200:
                self.runs[-1] += map(identity, page["items"])
                params["since"] = page["next_cursor"]
                self.is_done = is_last and not page["has_more"]
            if status != 200 or not page["has_more"]:
                time.sleep(0.1)


class Streamer(Pager):
    def read(self):
        self.last_id = None
        while not self.is_done:
            is_last = not self.clients.reading.is_set()
            url = f"{random.choice(self.clients.site.nodes).url}/changes"
            headers = {"Last-Event-ID": self.last_id} if self.last_id else {}
            asked = {"params": {"stream": "sse", **self.params}, "headers": headers, "timeout": 2}
            with (
                suppress(httpx.TransportError),
                connect_sse(self.clients.http, "GET", url, **asked) as it,
            ):
                self.clients.statuses[status := it.response.status_code] += 1
                try:
                    if status == 410 or (status == 200 and self.is_told_to_resync(it)):
                        self.last_id = None
                        self.runs.append([])
                except httpx.ReadTimeout:
                    self.is_done = is_last
            time.sleep(0.1)

    def is_told_to_resync(self, source):
        for event in source.iter_sse():
            if event.event == "resync":
                return True
            self.last_id = event.id
            self.runs[-1] += [identity(event.json())] if event.data else []
        return False


class Follower:
    def __init__(self, site):
        self.node, self.output, self.process = site.nodes[0], site.folder / "followed", None
        self.state = site.folder / "follower.json"

    def arguments(self):
        return ["follow", f"{self.node.url}/changes", "--state", self.state]

    def start(self, *options):
        command = [*self.node.manage, *self.arguments()]
        with self.output.open("a") as output:
            # A line that a kill cut short must not spoil the next.
            print(file=output, flush=True)
            self.process = subprocess.Popen(
                [*command, *options],
                env=clean_environment(),
                stdout=output,
                stderr=subprocess.DEVNULL,
            )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def finish(self):
        self.kill()
        self.start("--once")
        self.process.wait()

    def events(self):
        lines = self.output.read_text().splitlines()
        return {identity(json.loads(line))[1:] for line in lines if line.endswith("}")}


class Mirror(Follower):
    def __init__(self, site):
        super().__init__(site)
        self.file, self.output = site.folder / "mirror", site.folder / "mirrored"

    def arguments(self):
        return ["mirror", f"{self.node.url}/changes", self.file]


def identity(item):
    return item["sequence"], item["type"], item["id"]


def _started(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread
