"""Runs the code of own-models.md and documents.md in a new project that installs only `changes`."""

import base64
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import psycopg
import pytest

from tests.support.api import postgres_only
from tests.support.docs import code_blocks
from tests.support.environment import clean_environment
from tests.support.node import MANAGE
from tests.support.postgres import cluster
from tests.support.project import Project, manual
from tests.support.services import running
from tests.support.streams import Listener
from tests.support.waiting import eventually, free_port, in_thread

BEFORE_THE_FEED = """
from django.contrib.auth.models import User
from shop.models import Order
for name in ("first", "second"):
    Order.objects.create(customer=User.objects.create_user(name))
"""
AFTER = """
import json, sys
from django.contrib.auth.models import User
from django.test import Client
from shop.models import Order
Order.objects.filter(pk=1, status="new").update(status="shipped")
Order.objects.filter(pk=2).update(customer=1)
Order.objects.get(pk=1).delete()

def ask(user, path):
    client = Client(SERVER_NAME="localhost")
    if user:
        client.force_login(user)
    response = client.get(path)
    if response.status_code != 200 or "admin" in path:
        return response.status_code
    return [f"{e['event_type']} {e['data']['id']}" for e in response.json()["events"]]

staff, first = User.objects.create_superuser("staff"), User.objects.get(pk=1)
print(json.dumps({
    "staff": ask(staff, "/orders/changes?wait=50"),
    "own": ask(first, "/orders/changes"),
    "left": ask(staff, "/orders/changes?customer=2"),
    "refused": [ask(first, "/orders/changes" + query) for query in ("?customer=", "?customer=2", "?customer=2&customer=1")],
    "anonymous": ask(None, "/orders/changes?customer=None"),
    "admin": [ask(staff, "/admin/changes/" + page) for page in ("event/", "event/status/", "event/1/change/", "epoch/do/rotate/")],
    "imported": sorted({"feedsite", "notes"} & set(sys.modules)),
}))
"""


def test_the_page_works_as_written(project):
    models, *blocks = manual()
    more_models, *more_blocks = code_blocks("engine/documents.md", "python")
    project.configure("INSTALLED_APPS += ['taggit']")
    project.add([models, more_models]).run("makemigrations", "shop")
    project.run("migrate")
    project.python(BEFORE_THE_FEED)
    project.add([*blocks, *more_blocks]).run("migrate")
    later = ["order.updated 1", "order.updated 2", "order.deleted 1"]
    assert project.python(AFTER) == {
        "staff": ["order.created 1", "order.created 2", *later],
        "own": ["order.created 1", *later],
        "left": ["order.created 2", "order.deleted 2"],
        "refused": [400, 403, 403],
        "anonymous": 403,
        "admin": [200] * 4,
        "imported": [],
    }
    document = {"title": "Help", "agent": "a", "replies": ["Soon"], "tags": ["urgent"]}
    assert project.python(TICKET) == [document, 0]
    assert "erased 3 of the 3" in project.run("forget", "orders", "shop.Order", 1).stdout
    assert "agree" in project.run("verify_feed").stdout


FIRST_READ = """
import base64, doctest, json
from django.test import Client
session = doctest.DocTestParser().get_doctest(%r, {}, "the shell", None, 0)
assert doctest.DocTestRunner().run(session).failed == 0
login = {"Authorization": "Basic " + base64.b64encode(b"ann:secret").decode()}
print(json.dumps(Client(headers=login).get("/orders/changes").json()))
"""


def test_the_shell_session_gives_the_page_that_is_shown(project):
    project.add(manual()).run("makemigrations", "shop")
    project.run("migrate")
    [session], [shown] = (code_blocks("engine/own-models.md", it) for it in ("pycon", "json"))
    page = project.python(FIRST_READ % session)
    events = [event | {"id": "evt_…", "at": "…"} for event in page["events"]]
    assert page | {"events": events, "next_cursor": "ZWNk…"} == json.loads(shown)


TICKET = """
import json
from django.contrib.auth.models import User, update_last_login
from changes.log.reading import read
from changes.models import OutboxRow
from shop.feeds import tickets
from shop.models import Ticket
ticket = Ticket.objects.create(title="Help", agent=(agent := User.objects.create(username="a")))
ticket.tags.add("urgent"), ticket.replies.create(text="Soon")
last = json.loads(read(tickets, None, limit=9).events[-1][1])
update_last_login(None, agent)
print(json.dumps([last["data"], OutboxRow.objects.filter(feed="tickets").count()]))
"""


@pytest.fixture
def shop(project):
    project.add(manual()).run("makemigrations", "shop")
    project.run("migrate")
    project.python(BEFORE_THE_FEED)
    return project


EVENTS = """
import json
from changes.log.reading import read
from changes.models import Epoch
from shop.feeds import orders
events = [json.loads(event) for _, event in read(orders, None, limit=500).events]
print(json.dumps([Epoch.objects.count(), *(list(event["data"].values()) for event in events)]))
"""
RENAME = """
from django.db import migrations
class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [
        migrations.RunSQL("UPDATE shop_order SET status = 'paid' WHERE id = 1"),
        migrations.RenameField("order", "status", "state"),
    ]
"""


def test_a_write_that_is_pending_across_a_rename_is_not_read_as_nulls(shop):
    for name in ("shop/models.py", "shop/feeds.py"):
        path = shop.folder / name
        path.write_text(
            path.read_text().replace("status =", "state =").replace('"status"', '"state"')
        )
    shop.append("shop/migrations/0002_rename.py", RENAME)
    shop.run("migrate")
    assert shop.python(EVENTS) == [1, [1, "paid"], [2, "new"]]

    shop.run("migrate", "changes", "zero")
    shop.python("from shop.models import Order; Order.objects.update(state='works')")


STALE_REPLICA = """
DATABASES["replica"] = {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "empty"}
class Router:
    def db_for_read(self, model, **hints):
        return "replica"
    def db_for_write(self, model, **hints):
        return "default"
DATABASE_ROUTERS = [Router()]
"""
READS_RELATIONS = """
from changes.feeds import Change
@orders.track(Order)
def with_name(order, change):
    return Change("named", data={"name": order.customer.username, "of": Order.objects.count()})
"""
KEEPS_UP = """
from changes import upkeep
from changes.install import table_check
from shop.models import Order
Order.objects.update(status="paid")
Order.objects.create(customer_id=1).delete()
upkeep.prepare(), upkeep.prepare(), table_check.heal()
"""


def test_the_engine_and_describe_functions_read_the_primary(shop):
    shop.append("shop/feeds.py", READS_RELATIONS)
    shop.run("migrate")
    shop.configure(STALE_REPLICA)
    shop.python(KEEPS_UP)
    epochs, *events = shop.python(EVENTS)
    assert (epochs, events.count(["first", 2])) == (1, 4)
    assert "agree" in shop.run("verify_feed", "--repair").stdout


TRANSLATED = """
from changes.feeds import Change
from django.utils import timezone
from django.utils.translation import gettext_lazy
for in_transaction in (False, True):
    @orders.track(Order, in_transaction=in_transaction)
    def translated(order, change):
        return Change("word", {"word": gettext_lazy("Yes"), "zone": timezone.get_current_timezone_name()})
"""
IN_GERMAN = """
from django.utils import timezone, translation
from shop.models import Order
translation.activate("de"), timezone.activate("Europe/Berlin")
Order.objects.create(customer_id=1)
"""


def test_a_function_sees_the_default_language_and_time_zone_whoever_numbers(shop):
    shop.append("shop/feeds.py", TRANSLATED)
    shop.configure("LANGUAGE_CODE = 'fr'")
    shop.run("migrate")
    _, *events = shop.python(IN_GERMAN + EVENTS)
    assert [event for event in events if isinstance(event[0], str)] == [["Oui", "UTC"]] * 6


POLL_BESIDE_A_WRITER = """
import psycopg
from django.db import connection
from changes.log.reading import read
from shop.feeds import orders
with psycopg.connect(%r) as writer:
    writer.execute("UPDATE shop_order SET status = 'paid'")
    read(orders, None, limit=5)
    locks = "SELECT count(*) FROM pg_locks JOIN pg_class ON oid = relation WHERE mode = 'SIReadLock'"
    here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    print(writer.execute(f"{locks} AND {here} AND relname ~ 'ticket|outbox'").fetchone()[0])
"""


@postgres_only
def test_no_reader_can_fail_a_writer_on_a_server_that_is_serializable_by_default(shop):
    with psycopg.connect(url := shop.database_url, autocommit=True) as database:
        name = database.info.dbname
        database.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    assert shop.python(POLL_BESIDE_A_WRITER % url) == 0


UNTOUCHED = """
import json
from django.db import connection, models
from django.db.backends.utils import CursorWrapper
from django.db.models.deletion import Collector
from shop.models import Order
Order.objects.update(status="paid")
methods = [Order.save_base, Order._save_table, Collector.delete, CursorWrapper.execute]
signals = [models.signals.post_save, models.signals.pre_delete, models.signals.post_delete]
print(json.dumps([
    *connection.execute_wrappers,
    *(method.__name__ for method in methods if "changes" in method.__code__.co_filename.split("/")[-3:]),
    *(str(signal) for signal in signals if signal.has_listeners(Order)),
]))
"""


def test_a_default_feed_adds_no_signal_wrapper_or_patch(shop):
    assert shop.python(UNTOUCHED) == []


ITS_OWN_TESTS = """
from django.test import TransactionTestCase
from changes.log.reading import read
from shop.feeds import orders
from shop.models import Order

class Reloaded(TransactionTestCase):
    serialized_rollback = True

    def test_once(self):
        Order.objects.update(status="paid")
        self.assertEqual(len(read(orders, None, limit=9).events), 2)

    test_twice = test_thrice = test_once
"""
SEED = """
from django.db import migrations
def seed(apps, editor):
    user = apps.get_model("auth", "User").objects.create()
    apps.get_model("shop", "Order").objects.create(customer=user)
class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [migrations.RunPython(seed)]
"""


def test_a_projects_tests_may_use_serialized_rollback(project):
    project.add(manual()).run("makemigrations", "shop")
    project.append("shop/migrations/0002_seed.py", SEED)
    project.append("shop/tests.py", ITS_OWN_TESTS)
    assert "Ran 3 tests" in project.run("test").stderr


LOGINS = """
from django.contrib.auth.models import User
User.objects.update(password=User.objects.create_superuser("staff", password="p").password)
"""


def test_a_feed_waits_and_streams_under_uvicorn_and_can_be_mirrored(shop, tmp_path):
    shop.configure("MIDDLEWARE.insert(0, 'django.middleware.gzip.GZipMiddleware')")
    shop.python(LOGINS)
    ship = "from shop.models import Order; Order.objects.filter(pk=%d).update(status='shipped')"
    url = f"http://127.0.0.1:{(port := free_port())}/orders/changes"
    command = [sys.executable, "-m", "uvicorn", "mysite.asgi:application", "--port", port]
    with (
        running(command, port, cwd=shop.folder, env=shop.environment) as server,
        httpx.Client(auth=("staff", "p"), trust_env=False, timeout=60) as http,
        Listener(http, url, cursor="snapshot", limit=1) as listener,
    ):
        assert http.get(url, params={"customer": "café", "wait": 1}).status_code == 200
        cursor = http.get(url, params={"cursor": "now"}).json()["next_cursor"]
        waiter = in_thread(http.get, url, params={"cursor": cursor, "wait": 50})
        shop.python(ship % 1)
        assert [e["data"] for e in waiter.result(25).json()["events"]] == [
            {"id": 1, "status": "shipped"}
        ]
        eventually(lambda: listener.items == http.get(url).json()["events"])

        login = f"Authorization: Basic {base64.b64encode(b'staff:p').decode()}"
        mirror = [
            *MANAGE,
            "mirror",
            f"{url}?customer=1",
            tmp_path / "copy",
            "--once",
            "--header",
            login,
        ]
        subprocess.run(mirror, check=True, env=clean_environment())
        with closing(sqlite3.connect(tmp_path / "copy")) as copy:
            rows = copy.execute("SELECT * FROM records").fetchall()
        assert rows == [("shop.order", "1", '{"id":1,"status":"shipped"}')]

        with (
            httpx.Client(auth=("first", "p"), trust_env=False, timeout=60) as customer,
            Listener(customer, url, cursor="now") as own,
        ):
            cursor = customer.get(url, params={"cursor": "now"}).json()["next_cursor"]
            waiter = in_thread(customer.get, url, params={"cursor": cursor, "wait": 50})
            demote = (
                "from django.contrib.auth.models import User; User.objects.update(is_staff=False)"
            )
            shop.python(f"{demote}; {ship % 2}; {ship % 1}".replace("shipped", "returned"))
            events = waiter.result(25).json()["events"]
            assert [event["data"]["id"] for event in events] == [1]
            eventually(lambda: own.items == events)
        # Its cursor is the whole feed's, which it may no longer read.
        eventually(lambda: listener.status == 400)
        assert len(listener.items) == 3

        # A stream does not hold up the server's shutdown.
        with Listener(http, url, customer=3):
            server.terminate()
            server.wait(10)


ITEM = """from django.db import models
class Item(models.Model):
    a = models.IntegerField(primary_key={})
    b = models.IntegerField(primary_key={})
"""
ITEM_FEED = """# shop/feeds.py
from rest_framework.permissions import AllowAny
from changes.feeds import Change, Feed
from shop.models import Item
items = Feed("items", snapshot=True, permission_classes=[AllowAny])
items.track(Item)(lambda item, change: Change(change, {"a": item.a}))
"""
# Only Django's idea of the key moves, so the catalog shows nothing.
MOVE_KEY = """from django.db import migrations, models
class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [migrations.SeparateDatabaseAndState(state_operations=[
        migrations.AlterField("item", "a", models.IntegerField()),
        migrations.AlterField("item", "b", models.IntegerField(primary_key=True))])]
"""
ITEM_COPY = """
import json
from changes.testing import events
from shop.models import Item
Item.objects.filter(a=3).delete()
last = {it["record"]["id"]: it for it in events("items")}
print(json.dumps({id: it["data"]["a"] for id, it in last.items() if it["change"] != "deleted"}))
"""


def test_readers_get_the_new_keys_when_another_column_becomes_the_primary_key(project):
    (models := project.folder / "shop/models.py").write_text(ITEM.format(True, False))
    project.add([next(it for it in manual() if "mysite/settings.py" in it), ITEM_FEED])
    project.run("makemigrations", "shop"), project.run("migrate")
    project.python("from shop.models import Item\nfor a in 1, 2, 3: Item(a, a + 1).save()")
    project.run("prune")
    models.write_text(ITEM.format(False, True))
    project.append("shop/migrations/0002_key.py", MOVE_KEY)
    project.run("migrate")
    assert project.python(ITEM_COPY) == {"2": 1, "3": 2}
    project.run("verify_feed")


FORGET_A_SECRET = """
import json
from django.contrib.auth.models import User
from changes.utils.sql import run
from shop.feeds import orders
from shop.models import Order
run("CREATE EXTENSION pg_stat_statements")
Order.objects.create(customer=User.objects.create(), status="secret").delete()
orders.forget(Order, 1)
queries = [query for (query,) in run("SELECT query FROM pg_stat_statements")]
print(json.dumps([any(text in it for it in queries) for text in ("changes_append", "secret")]))
"""


@postgres_only
def test_postgresqls_statistics_keep_no_records_text(tmp_path):
    with cluster(settings=["shared_preload_libraries=pg_stat_statements"]) as server:
        project = Project(tmp_path, server.url).add(manual())
        project.run("makemigrations", "shop"), project.run("migrate")
        assert project.python(FORGET_A_SECRET) == [True, False]


def test_a_reader_of_several_scopes_waits_and_streams(shop):
    shop.python(LOGINS)
    url = f"http://127.0.0.1:{(port := free_port())}/orders/changes"
    command = [sys.executable, "-m", "uvicorn", "mysite.asgi:application", "--port", port]
    move = "from shop.models import Order; Order.objects.filter(pk=%d).update(customer=%d)"
    both = {"customer": [2, 3], "cursor": "now"}
    with (
        running(command, port, cwd=shop.folder, env=shop.environment),
        httpx.Client(auth=("staff", "p"), trust_env=False, timeout=60) as http,
        Listener(http, url, **both) as listener,
    ):
        for order, customer, change in [(2, 3, "updated"), (1, 2, "updated"), (2, 1, "deleted")]:
            cursor = http.get(url, params=both).json()["next_cursor"]
            waiter = in_thread(http.get, url, params=both | {"cursor": cursor, "wait": 50})
            shop.python(move % (order, customer))
            [event] = waiter.result(25).json()["events"]
            assert (event["data"]["id"], event["change"]) == (order, change)
            eventually(lambda: listener.items[-1:] == [event])  # noqa: B023
        assert len(listener.items) == 3


INVOICE = """
import json
from django.contrib.auth.models import User
from changes.testing import events
from shop.models import Invoice
invoice = Invoice.objects.create(customer=User.objects.create(email="ann@example.com"), total=9)
Invoice.objects.create(customer=invoice.customer, total=1, draft=True).lines.create()
events("orders"), invoice.lines.create(sku="pen")
print(json.dumps({it["event_type"]: it | {"id": "evt_…", "at": "…"} for it in events("orders")}))
"""


def test_the_page_on_publishing_works_as_written(project):
    project.add([*manual(), *code_blocks("engine/publishing.md", "python")]).run(
        "makemigrations", "shop"
    )
    project.run("migrate")
    found, [shown] = project.python(INVOICE), code_blocks("engine/publishing.md", "json")
    assert found["invoice.updated"] == json.loads(shown)
    assert found["line.created"]["data"] == {"id": 2, "sku": "pen", "total": "9.00"}
    assert "agree" in project.run("verify_feed").stdout
