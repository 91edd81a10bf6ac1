"""Readers of server-sent events."""

import json
import threading
from contextlib import contextmanager, suppress

import httpx
from httpx_sse import connect_sse
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program
from tests.support.waiting import eventually

LISTEN = """url => {
    window.items = [];
    window.source = new EventSource(url);
    source.onmessage = event => items.push(JSON.parse(event.data));
    source.addEventListener("resync", event => items.push(JSON.parse(event.data).code));
}"""


@contextmanager
def chromium():
    """While it runs, Django refuses database calls in this thread."""
    with sync_playwright() as playwright:
        path = program("chromium", "chromium-browser", "google-chrome")
        # Without a GPU, emulating one takes much of a test's time.
        plain = ["--disable-gpu", "--disable-software-rasterizer"]
        browser = playwright.chromium.launch(executable_path=path, args=plain)
        expect.set_options(timeout=20_000)
        yield browser
        browser.close()


@contextmanager
def browser_page(**options):
    with chromium() as browser:
        yield browser.new_page(**options)


class Listener:
    """httpx-sse in a thread, reconnecting as a browser does until it is told to resync."""

    def __init__(self, http, path, **params):
        self.items, self.last_id, self.resync, self.status = [], "", None, None
        self.opened, self.is_over = 0, threading.Event()
        threading.Thread(target=self.listen, args=(http, path, params), daemon=True).start()
        eventually(lambda: self.opened)

    def listen(self, http, path, params):
        while not self.is_over.wait(0.05):
            headers = {"Last-Event-ID": self.last_id} if self.last_id else {}
            query = {"params": {"stream": "sse", **params}, "headers": headers}
            with suppress(httpx.TransportError), connect_sse(http, "GET", path, **query) as source:
                self.opened, self.status = self.opened + 1, source.response.status_code
                if 400 <= self.status < 500:
                    return
                for event in source.iter_sse() if self.status == 200 else ():
                    if event.event == "resync":
                        self.resync = event.json()
                        return
                    self.last_id = event.id
                    self.items += [json.loads(event.data)] if event.data else []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.is_over.set()
