"""Runs the code of the README and subscriptions.md in a project that installs only `changes`."""

import asyncio
import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.docs import code_blocks
from tests.support.opensearch import opensearch
from tests.support.programs import program
from tests.support.project import manual
from tests.support.services import running
from tests.support.stores import OpenSearchStore
from tests.support.waiting import eventually, free_port

SEARCH, REPORT_MODEL, REPORT, CACHE, NATS, TESTS = code_blocks("engine/subscriptions.md", "python")

SETTINGS = """
import sys
# The extras of webhooks are not installed.
sys.modules |= {"standardwebhooks": None}
CACHES = {"default": {
    "BACKEND": "django.core.cache.backends.filebased.FileBasedCache", "LOCATION": BASE_DIR / "cache"
}}
"""
START = """
import json
from django.contrib.auth.models import User
from django.core.cache import cache
from django.core.management import call_command
from shop.models import *
def order(count):
    customer, _ = User.objects.get_or_create(username="ann")
    Order.objects.bulk_create(Order(customer=customer) for _ in range(count))
def run():
    call_command("subscription", "run", "--once", stdout=open("/dev/null", "w"))
"""
USE = """
def state():
    run()
    report = list(OrderReport.objects.order_by("id").values_list("id", "status"))
    return [report, sorted(cache.get_many([f"order:{n}" for n in (1, 2, 3)]))]
order(3), run()
cache.set_many({f"order:{n}": "stale" for n in (1, 2, 3)})
Order.objects.filter(pk=1).update(status="paid"), Order.objects.filter(pk=2).delete()
before = state()
Order.objects.filter(pk=3).delete()
call_command("rotate_epoch", "--reason", "a drill", "--no-input", stdout=open("/dev/null", "w"))
print(json.dumps([before, state()]))
"""


def install(project, *blocks, **variables):
    project.environment |= variables
    project.add([*manual(), *blocks]).configure(SETTINGS)
    project.run("makemigrations", "shop"), project.run("migrate")
    return project


def copied(path):
    with closing(sqlite3.connect(path, 30)) as file:
        return [json.loads(data) for (data,) in file.execute("SELECT data FROM records")]


def test_the_report_the_cache_the_mirror_and_the_test_work_as_written(project, tmp_path):
    copy = tmp_path / "copy.db"
    install(project, SEARCH, REPORT_MODEL, REPORT, CACHE, TESTS, SEARCH_URL=str(copy))
    assert project.python(START + USE) == [
        [[[1, "paid"], [3, "new"]], ["order:3"]],
        [[[1, "paid"]], []],
    ]
    assert "Ran 1 test" in project.run("test", "--no-input").stderr
    assert copied(copy) == [{"id": 1, "status": "paid"}]


# It kills its own process: in mid-batch, just before the commit, and just after it.
DYING = """# shop/feeds.py
import os, signal
from django.db import transaction
from changes.subscriptions import leases
from shop.models import OrderReport

leases.LEASE, leases.RENEW_SECONDS, moment = 500_000, 0.1, os.environ.get("KILL")
kill = lambda: os.kill(os.getpid(), signal.SIGKILL)

@orders.subscribe("count", batch=10)
def count(events):
    for index, event in enumerate(events):
        OrderReport.objects.create(id=OrderReport.objects.count(), status=event["record"]["id"])
        if (moment, index) == ("midway", 5):
            kill()
    if moment == "before":
        transaction.get_connection().commit = kill
    if moment == "after":
        transaction.on_commit(kill)
"""
COUNTED = "print([int(it.status) for it in OrderReport.objects.order_by('id')])"


def test_through_kills_each_event_is_counted_once_and_the_copy_is_whole(project, tmp_path):
    copy = tmp_path / "copy.db"
    install(project, SEARCH, REPORT_MODEL, DYING, SEARCH_URL=str(copy))
    project.python(START + "order(35)")
    for moment in ("after", "midway", "before"):
        project.environment["KILL"] = moment
        assert project.run("subscription", "run", check=False).returncode == -9
    del project.environment["KILL"]

    def has_caught_up():
        listed = json.loads(project.run("subscription", "list").stdout)["subscriptions"]
        return not any(it["lag_events"] or it["lag_seconds"] for it in listed)

    with project.upkeep():
        eventually(has_caught_up, 60)
    assert project.python(START + COUNTED) == [*range(1, 36)]
    assert len(copied(copy)) == 35


@pytest.mark.services
def test_the_search_index_works_as_written(project):
    with opensearch() as url, closing(OpenSearchStore(url)) as index:
        install(project, SEARCH, SEARCH_URL=index.target)
        project.python(START + "order(2), run(), Order.objects.update(status='paid'), run()")
        assert index.seen() == {("shop.order", str(n)): {"id": n, "status": "paid"} for n in (1, 2)}
        assert json.loads(project.run("subscription", "check", "search").stdout)["records"] == 2


PAID = {"status": "paid", "customer": {"email": ""}}
README_ORDERS = "order(3), run(), Order.objects.update(status='paid'), Order(pk=3).delete(), run()"


def follow_the_readme(project, destination):
    feeds, settings = code_blocks("../README.md", "python")
    model, more_settings, *_ = manual()
    if not project.database_url:
        project.configure(more_settings.partition("# On SQLite only:")[2])
    feeds = feeds.replace("opensearch+http://127.0.0.1:9200/orders", destination)
    project.add([model, feeds, settings]).run("makemigrations", "shop")
    project.run("migrate")
    project.python(START + README_ORDERS)
    assert json.loads(project.run("subscription", "check", "search").stdout)["records"] == 2


def test_the_readmes_lines_keep_a_file_in_step(project):
    follow_the_readme(project, "orders.db")
    assert copied(project.folder / "orders.db") == [{"id": n} | PAID for n in (1, 2)]


@pytest.mark.services
def test_the_readmes_lines_keep_a_search_index_in_step(project):
    with opensearch() as url, closing(OpenSearchStore(url)) as index:
        follow_the_readme(project, index.target)
        assert index.seen() == {("shop.order", str(n)): {"id": n} | PAID for n in (1, 2)}


FAILS_HALFWAY = """# shop/feeds.py
whole = publish
async def publish(events):
    events[0]["data"]["text"] = "x" * 2**20 * (events[0]["data"]["id"] == 1)
    await whole([it for it in events if it["data"]["id"] < 3 or not os.environ.get("FAIL")])
    assert events[-1]["data"]["id"] < 3 or not os.environ.get("FAIL")
"""


@pytest.mark.services
def test_nats_gets_each_cloud_event_once_though_a_batch_is_sent_twice(project, tmp_path):
    import nats

    url = f"nats://127.0.0.1:{(port := free_port())}"

    async def stream():
        async with await nats.connect(url) as server:
            jetstream = server.jetstream()
            info = await jetstream.add_stream(
                name="ORDERS", subjects=["orders"], duplicate_window=600
            )
            return [await jetstream.get_msg("ORDERS", n + 1) for n in range(info.state.messages)]

    install(project, NATS, FAILS_HALFWAY, NATS_URL=url).python(START + "order(3)")
    once = ("subscription", "run", "nats", "--once")
    assert "NoServersError" in project.run(*once, check=False).stdout
    server = [
        program("nats-server"),
        "-js",
        "-a",
        "127.0.0.1",
        "-p",
        port,
        "-sd",
        tmp_path / "nats",
    ]
    with running(server, port, stderr=subprocess.DEVNULL):
        assert asyncio.run(stream()) == []
        project.environment["FAIL"] = "yes"
        assert (project.run(*once, check=False).returncode, len(asyncio.run(stream()))) == (1, 2)
        del project.environment["FAIL"]
        project.run(*once)
        messages = asyncio.run(stream())
    events = [json.loads(message.data) for message in messages]
    assert [(it["specversion"], it["type"], it["data"]["record"]["id"]) for it in events] == [
        ("1.0", "order.created", n) for n in "123"
    ]
    assert ["data" in it["data"] for it in events] == [False, True, True]
    assert [it["id"] for it in events] == [it.headers["Nats-Msg-Id"] for it in messages]
