import io
import json
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
from django.core.management import call_command
from rest_framework.permissions import AllowAny

from changes import install
from changes.feeds import Change, Feed, registry
from changes.recovery import epochs
from changes.subscriptions import leases, runner
from changes.subscriptions.declarations import declared
from changes.subscriptions.models import Subscription
from changes.utils.times import DAY
from tests.shop.models import Customer, Order
from tests.webhooks.conftest import receiver  # noqa: F401

committing = pytest.mark.django_db(transaction=True)


def describe(order, change):
    data = {"id": order.pk, "total": order.total}
    return Change(f"order.{change}", data=data, scopes={"customer": [order.customer_id]})


def migrate():
    install.after_migrate("default")


def rotate():
    epochs.rotate(by="test", reason="a drill")
    # SQLite's clock counts milliseconds, so the next write could seem to be from before this.
    time.sleep(0.002)


def command(*arguments):
    call_command("subscription", *arguments, stdout=(out := io.StringIO()))
    return json.loads(out.getvalue())


def listed(name):
    return next(it for it in command("list")["subscriptions"] if it["name"] == name)


def stored(name):
    return Subscription.objects.get(pk=name)


def order(*totals, customer=None):
    """The last of the orders that it makes."""
    customer = customer or Customer.objects.get_or_create(name="Ann")[0]
    return [Order.objects.create(customer=customer, total=total) for total in totals][-1]


def totals(events):
    return [it["data"].get("total", it["event_type"]) for it in events]


class Consumer:
    """A subscription's function. It calls `action` with each event, and keeps each whole batch."""

    def __init__(self, action=None):
        self.action, self.batches = action, []

    def __call__(self, events):
        for event in events if self.action else ():
            self.action(event)
        self.batches.append(events)

    @property
    def events(self):
        return [event for batch in list(self.batches) for event in batch]

    @property
    def totals(self):
        return totals(self.events)


def subscribe(feed, name="it", action=None, **options):
    feed.subscribe(name, **options)(consumer := Consumer(action))
    migrate()
    return consumer


@pytest.fixture(autouse=True)
def no_declaration_outlives_its_test():
    before = dict(registry)
    yield
    declared.clear(), registry.clear(), registry.update(before)


@pytest.fixture
def feed(db):
    """A snapshot feed of orders."""
    feed = Feed("sales", scopes=["customer"], snapshot=True, permission_classes=[AllowAny])
    feed.track(Order)(describe)
    migrate()
    return feed


@contextmanager
def running():
    stop = threading.Event()
    (thread := threading.Thread(target=runner.run, args=[stop])).start()
    try:
        yield
    finally:
        stop.set(), thread.join(30)
        assert not thread.is_alive()


@pytest.fixture
def start_runner(transactional_db, monkeypatch):
    monkeypatch.setattr(runner, "LOOK_SECONDS", 0.02)
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    # So that no lease ends because the machine is busy.
    monkeypatch.setattr(leases, "LEASE", DAY)
    with ExitStack() as stack:
        yield lambda: stack.enter_context(running())


class Gate:
    """Holds the first call that reaches it, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, *args):
        if not self.reached.is_set():
            self.reached.set()
            # Far longer than `eventually` waits, so that it cannot open in time by itself.
            assert self.opened.wait(300)

    def wait(self):
        assert self.reached.wait(30)

    def open(self):
        self.opened.set()


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.open()
