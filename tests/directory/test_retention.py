import io
from datetime import timedelta

import pytest
from django.core.management import call_command

from changes.log import pruning
from changes.models import Event, ScopeEntry
from changes.recovery import positions
from changes.utils import sql
from feedsite.directory.feeds import feed
from tests.changes.reading import read
from tests.directory.making import head, published, verified
from tests.factories import OrderFactory
from tests.shop.feeds import orders
from tests.support.api import get, identities, ok, refused
from tests.support.waiting import eventually, in_thread

pytestmark = pytest.mark.django_db

PATH = "/v1/changes"


@pytest.fixture
def days_ago(monkeypatch):
    """Numbers what the function writes as if that long ago."""
    allot = positions.allot

    def run(days, write):
        with monkeypatch.context() as patch:
            shift = timedelta(days=days) // timedelta(microseconds=1)
            patch.setattr(
                positions,
                "allot",
                lambda n, above, clock: allot(n, above=above, clock=clock - shift),
            )
            return write()

    return run


def cursors_after(names):
    return [verified(f"{name}.example") and head() for name in names]


@pytest.fixture
def aged(days_ago, monkeypatch):
    """The cursors after a, b and c, which have expired, and after d and e, which have not."""
    monkeypatch.setattr(pruning, "CHUNK", 1)
    return days_ago(90.01, lambda: cursors_after("abc")) + days_ago(
        89.99, lambda: cursors_after("de")
    )


def check(aged):
    _, below, floor, above, last = aged
    expired = refused(get(PATH, cursor=below), 410, "cursor_expired", "90-day retention")
    assert expired["next_cursor"] == last
    assert [name for _, name in published(floor)] == ["d.example", "e.example"]
    assert published() == published(floor)
    assert [name for _, name in published(above)] == ["e.example"]


def test_cursors_around_the_floor_before_during_and_after_pruning(aged):
    check(aged)
    for _ in pruning.prune(feed):
        check(aged)
    assert Event.objects.count() == 4


@pytest.mark.django_db(transaction=True)
def test_readers_racing_two_pruners_get_whole_pages_or_410(aged):
    pruners = [in_thread(pruning.prune_all) for _ in range(2)]
    eventually(lambda: check(aged) or all(pruner.done() for pruner in pruners))
    assert sum(pruner.result() for pruner in pruners) == 6


def test_a_longer_retention_does_not_hide_what_was_pruned(aged, monkeypatch):
    pruning.prune_all()
    monkeypatch.setattr(feed, "retention", timedelta(days=365))
    refused(get(PATH, cursor=aged[1]), 410, "cursor_expired")
    assert len(published(aged[2])) == 2


@pytest.mark.parametrize("pruned", [False, True])
def test_a_caught_up_cursor_outlives_every_event(days_ago, pruned):
    stale, caught_up = days_ago(100, lambda: cursors_after("ab"))
    if pruned:
        pruning.prune_all()
    assert refused(get(PATH, cursor=stale), 410, "cursor_expired")["next_cursor"] == caught_up
    empty = {"events": [], "next_cursor": caught_up, "has_more": False}
    assert ok(get(PATH, cursor=caught_up)) == ok(get(PATH)) == empty


def test_prune_removes_scope_entries_and_leaves_the_notes_feed(days_ago, alice):
    days_ago(1000, lambda: (alice.post(), identities()))
    old = days_ago(31, lambda: (OrderFactory(), read())[0])
    kept = OrderFactory(customer=old.customer)
    read()
    out = io.StringIO()
    call_command("prune", stdout=out)
    assert "orders: deleted 1 expired events." in out.getvalue()
    entries = ScopeEntry.objects.filter(key=orders.scope_key("customer", kept.customer_id))
    assert entries.get().position > sql.clock() - 3600 * 10**6
    assert len(identities()) == 1


def test_serve_prunes_by_itself_without_rotating(make_node):
    node = make_node(FEEDSITE_RETENTION_DAYS="0.00000001").start("--demo")
    cursor = node.get(PATH).json()["next_cursor"]
    eventually(lambda: not node.sql("SELECT 1 FROM changes_event WHERE feed = 'directory'"))
    node.post(node.register())
    node.stop()
    ok(node.start().get(PATH, cursor=cursor))
    assert node.epochs() == 1
