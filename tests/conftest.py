import itertools
from contextlib import ExitStack

import hypothesis
import pytest

from changes.conf import conf
from changes.log import due_work
from changes.recovery import state_uses, witness
from feedsite import config
from feedsite.web.caches import fallback
from tests.support import fork_server
from tests.support.databases import new_database
from tests.support.environment import POSTGRES_URL
from tests.support.name_server import name_server
from tests.support.node import Node
from tests.support.postgres import cluster
from tests.support.project import Project
from tests.support.templates import copy_of, template

pytest.register_assert_rewrite("tests.support.api")

from tests.support.api import Author  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
fork_server.is_enabled = True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Long tests, and those that mostly wait, would leave the processor idle at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("soak", "webhooks"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A retry that a test has set off must not meet the flush after it."""
    try:
        return (yield)
    finally:
        # One thread may start another.
        while due_work._threads:
            (thread := due_work._threads.popitem()[1]).cancel()
            thread.join(30)
        due_work._paused_until.clear()


@pytest.fixture(autouse=True)
def nothing_is_remembered(monkeypatch):
    """To the restore check, an earlier test's rollback would look like a restore."""
    for sighting in conf.STATE_DIR.glob("*.json"):
        sighting.unlink()
    monkeypatch.setattr(witness, "_memory", witness.Memory(None, "", None, False))
    monkeypatch.setattr(state_uses, "_recorded", ("", 0.0))


@pytest.fixture
def alice(db):
    return Author("alice")


@pytest.fixture
def bob(db):
    return Author("bob")


@pytest.fixture
def zone(settings):
    with name_server() as zone:
        settings.DIRECTORY_RESOLVERS = [("127.0.0.1", zone.port)]
        yield zone


@pytest.fixture
def limits(settings, monkeypatch, tmp_path):
    """Rate limits on, with the clock of their windows stopped."""
    settings.RATELIMIT_ENABLE = True
    settings.CACHES = config.caches(tmp_path, "")
    fallback.health.clear()
    clock = type("Clock", (), {"now": 1_800_000_000, "time": lambda self: self.now})()
    monkeypatch.setattr("django_ratelimit.core.time", clock)
    return clock


@pytest.fixture(scope="session")
def migrated(tmp_path_factory):
    with template(tmp_path_factory.mktemp("template")) as node:
        yield node


@pytest.fixture
def make_node(tmp_path, migrated):
    """Makes nodes on the kind of database that the suite runs on, unless given `database_url`.

    Those are migrated and have an operator already, unless they are to be `empty`.
    """
    numbers = itertools.count()
    with ExitStack() as stack:

        def make(database_url="", *, empty=False, **variables):
            folder = tmp_path / f"node{next(numbers)}"
            if database_url != "":
                node = Node(folder, database_url, **variables)
            elif empty or "FEEDSITE_DATA_DIR" in variables:
                node = Node(folder, stack.enter_context(new_database(POSTGRES_URL)), **variables)
            else:
                node = stack.enter_context(copy_of(migrated, folder, **variables))
            stack.callback(node.kill)
            return node

        yield make


@pytest.fixture
def server():
    """A PostgreSQL of this test's own, to stop and freeze."""
    if not POSTGRES_URL:
        pytest.skip("needs DATABASE_URL for PostgreSQL")
    with cluster() as server:
        yield server


@pytest.fixture
def project(tmp_path):
    with new_database(POSTGRES_URL) as url:
        yield Project(tmp_path, url)


@pytest.fixture
def node(make_node):
    return make_node().start()


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory, migrated):
    """One server with the demo records, for a module's tests that do not disturb each other."""
    with copy_of(migrated, tmp_path_factory.mktemp("shared")) as node:
        try:
            yield node.start("--demo")
        finally:
            node.kill()
