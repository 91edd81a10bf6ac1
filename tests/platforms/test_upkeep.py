"""A real `upkeep` in a project of one's own, whose network and neighbours misbehave."""

from contextlib import ExitStack
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.support.api import postgres_only
from tests.support.services import Relay
from tests.support.stores import PostgreSQLStore
from tests.support.waiting import eventually

pytestmark = postgres_only

MODELS = """# shop/models.py
from django.db import models
class Order(models.Model):
    pass
class Tally(models.Model):
    name, count = models.TextField(primary_key=True), models.IntegerField(default=0)
"""
SETTINGS = """# mysite/settings.py
import os
INSTALLED_APPS += ["changes"]
CHANGES_STATE_DIR = BASE_DIR / "state"
DATABASES["default"]["PORT"] = os.environ.get("RELAY", DATABASES["default"]["PORT"])
DATABASES["default"]["OPTIONS"] = {"application_name": "upkeep"}
"""
FEEDS = """# shop/feeds.py
from functools import partial
from django.db.models import F
from rest_framework.permissions import AllowAny
from changes.client.connections import silence
from changes.feeds import Change, Feed
from changes.subscriptions import leases
from shop.models import Order, Tally

silence.SILENT_SECONDS = silence.RECHECK_SECONDS = 0.5
leases.LEASE, leases.RENEW_SECONDS = 2_000_000, 0.2
orders = Feed("orders", snapshot=True, permission_classes=[AllowAny])
orders.track(Order)(lambda order, change: Change(change, {"id": order.pk}))

def count(name, events):
    Tally.objects.get_or_create(name=name)
    Tally.objects.filter(name=name).update(count=F("count") + len(events))

for name in map("tally{}".format, range(%d)):
    orders.subscribe(name)(partial(count, name))
"""
OPEN = """SELECT count(*) FROM pg_stat_activity
    WHERE application_name = 'upkeep' AND datname = current_database()"""


class Shop:
    def __init__(self, project, db):
        self.project, self.db = project, db

    def open(self, functions=1, *blocks):
        self.project.add([MODELS, SETTINGS, FEEDS % functions, *blocks])
        self.project.run("makemigrations", "shop"), self.project.run("migrate")

    def order(self):
        self.db.execute("INSERT INTO shop_order DEFAULT VALUES")

    def tallies(self):
        return [count for (count,) in self.db.execute("SELECT count FROM shop_tally")]


@pytest.fixture
def shop(project):
    with psycopg.connect(project.database_url, autocommit=True) as db:
        yield Shop(project, db)


@pytest.fixture
def relay(project):
    with Relay(urlsplit(project.database_url).port) as relay:
        yield relay


@pytest.mark.parametrize("option", ["False", "{'min_size': 1, 'max_size': 2}"])
def test_many_subscriptions_share_a_few_connections(shop, project, option):
    settings = f"CHANGES_MAX_CONNECTIONS = 4; DATABASES['default']['OPTIONS']['pool'] = {option}"
    shop.open(12, f"# mysite/settings.py\n{settings}")
    counts = []

    def have_counted(orders):
        counts.append(shop.db.execute(OPEN).fetchone()[0])
        return shop.tallies() == [orders] * 12

    with project.upkeep():
        for orders in (1, 2, 3):
            shop.order(), eventually(lambda: have_counted(orders))  # noqa: B023
    assert 0 < max(counts) <= 4
    assert project.log == ""


def test_upkeep_goes_on_when_its_connections_go_silent(shop, project, relay):
    shop.open()
    with project.upkeep(RELAY=str(relay.port)):
        shop.order(), eventually(lambda: shop.tallies() == [1])
        relay.mute_all(), shop.order()
        eventually(lambda: shop.tallies() == [2], 60)
        eventually(lambda: "has been silent" in project.log)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("CHANGES_MAX_CONNECTIONS = '10'", "changes.E008"),
        ("DATABASES['default']['NAME'] = 'missing'", "Cannot use the database"),
    ],
)
def test_upkeep_that_cannot_start_names_the_cause(shop, project, setting, cause):
    shop.open(), project.configure(setting)
    done = project.run("upkeep", check=False)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_a_takeover_frees_the_rows_that_a_lost_function_had_locked(shop, project, relay):
    shop.open()
    # A role that may not end the sessions of the one that logs in.
    shop.db.execute(f"CREATE ROLE {(role := f'role_{relay.port}')}")
    shop.db.execute(f"GRANT pg_read_all_data, pg_write_all_data TO {role}")
    project.configure(f"DATABASES['default']['OPTIONS']['assume_role'] = {role!r}")
    with project.upkeep(RELAY=str(relay.port)) as lost:
        shop.order(), eventually(lambda: shop.tallies() == [1])
        relay.last_words = b'UPDATE "shop_tally"'
        shop.order(), eventually(lambda: relay.muted), lost.kill()
    with project.upkeep():
        shop.order(), eventually(lambda: shop.tallies() == [3])
    assert "Ended the transaction of a worker that had lost tally0" in project.log


def test_a_function_frees_the_rows_that_its_own_lost_connection_had_locked(shop, project, relay):
    """A failed batch is tried again one event at a time, with no new lease."""
    shop.open()
    with project.upkeep(RELAY=str(relay.port)):
        shop.order(), eventually(lambda: shop.tallies() == [1])
        relay.last_words = b'UPDATE "shop_tally"'
        shop.db.execute("INSERT INTO shop_order VALUES (DEFAULT), (DEFAULT)")
        eventually(lambda: shop.tallies() == [3], 20)
    assert "Ended the transaction of a worker that had lost tally0" in project.log


def test_a_takeover_frees_a_copy_that_a_lost_worker_had_locked(shop, project, relay):
    store = PostgreSQLStore(project.database_url)
    address = urlsplit(store.target)
    target = store.target.replace(f":{address.port}/", f":{relay.port}/")
    shop.open(
        0,
        f"""# shop/feeds.py
from changes.client.destinations import postgresql
postgresql.LOST_SECONDS = 1
orders.mirror("copy", {target!r})""",
    )
    with ExitStack() as stack:
        lost = stack.enter_context(project.upkeep())
        shop.order(), eventually(lambda: len(store.seen()) == 1)
        relay.last_words = b"DO UPDATE SET data"
        shop.order(), eventually(lambda: relay.muted), lost.kill()
        stack.enter_context(project.upkeep())
        # Sooner than the destination's own limit of idleness would end it.
        shop.order(), eventually(lambda: len(store.seen()) == 3, 40)
