import json
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from changes.client import Mirror, mirror_loop, open_destination
from tests.support import stores
from tests.support.databases import new_database
from tests.support.environment import POSTGRES_URL
from tests.support.opensearch import opensearch
from tests.support.sources import Source

MARKS = {"opensearch": pytest.mark.services, "model": pytest.mark.django_db(transaction=True)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.asked.append(dict(parse_qsl(url.query)))
        self.server.headers.append(self.headers)
        if (answer := self.server.answers.pop(0)) is None:
            return
        status, body, *headers = answer
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def peer():
    """A server that gives scripted answers: (status, body, *headers), or None to hang up."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.asked, server.headers = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def pytest_generate_tests(metafunc):
    """A test with a `store` runs on each kind, or on those that its `stores` marker names.

    Only a model depends on the suite's own database, so each other kind belongs to one of the runs.
    """
    if "store" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("stores")
        here = ["postgresql"] if POSTGRES_URL else ["sqlite", "own"]
        kinds = [
            pytest.param(kind, marks=MARKS.get(kind, ()))
            for kind in [*here, "model", "opensearch"]
            if not marker or kind in marker.args
        ]
        elsewhere = pytest.mark.skip(reason="belongs to the run on the other database")
        metafunc.parametrize("store", kinds or [pytest.param(None, marks=elsewhere)], indirect=True)


@pytest.fixture(scope="session")
def postgresql_url():
    with new_database(POSTGRES_URL) as url:
        yield url


@pytest.fixture(scope="session")
def opensearch_url():
    with opensearch() as url:
        yield url


@pytest.fixture
def store(request, tmp_path):
    if request.param == "opensearch":
        with closing(stores.OpenSearchStore(request.getfixturevalue("opensearch_url"))) as store:
            yield store
    elif request.param == "model":
        yield stores.ModelStore()
    elif request.param == "postgresql":
        yield stores.PostgreSQLStore(request.getfixturevalue("postgresql_url"))
    else:
        yield stores.SQLiteStore(tmp_path) if request.param == "sqlite" else stores.OwnStore()


@pytest.fixture
def source():
    (source := Source()).put(*range(7))
    return source


@pytest.fixture
def worker(source, store, monkeypatch):
    """Makes a mirror of `source` in `store`, with a connection of its own."""
    monkeypatch.setattr(mirror_loop, "LONGEST_PAUSE", 0.05)
    with ExitStack() as stack:
        yield lambda to=None: Mirror(
            source, stack.enter_context(open_destination(to or store.target))
        )


@pytest.fixture
def mirror(worker):
    """One that has caught up."""
    (mirror := worker()).catch_up()
    return mirror
