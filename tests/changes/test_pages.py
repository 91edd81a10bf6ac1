import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from changes.feeds import registry
from changes.log.cursors import Cursor
from changes.log.numbering import number_all
from changes.log.reading import Expiry, peek
from changes.recovery import epochs
from changes.utils.sql import run
from tests.changes.reading import ids, read
from tests.factories import CustomerFactory, OrderFactory
from tests.support.api import postgres_only

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("scoped", [False, True])
def test_a_page_and_its_cursor_check_are_one_statement(scoped, django_assert_num_queries):
    customer = CustomerFactory()
    made = OrderFactory.create_batch(3, customer=customer)
    scope = customer if scoped else None
    cursor = read(limit=1, customer=scope).cursor
    with django_assert_num_queries(1):
        assert ids(read(cursor, customer=scope)) == [order.pk for order in made[1:]]


@pytest.mark.parametrize("scoped", [False, True])
def test_a_page_scans_no_growing_table(scoped):
    order = OrderFactory()
    cursor, sent = read().cursor, []

    def record(execute, sql, params, *rest):
        sent.append((sql, params))
        return execute(sql, params, *rest)

    with connection.execute_wrapper(record):
        read(cursor, customer=order.customer if scoped else None)
    with connection.cursor() as db:
        if connection.vendor == "postgresql":
            # On tables this small it would rightly scan. Is there an index to use instead?
            db.execute("SET LOCAL enable_seqscan = off")
        db.execute(f"{connection.ops.explain_prefix} {sent[0][0]}", sent[0][1])
        plan = "\n".join(row[-1] for row in db.fetchall())
    assert "event_position" in plan
    for scan in ("Seq Scan", "SCAN changes_event", "SCAN entry"):
        assert scan not in plan


def test_a_scope_that_ends_moves_its_cursor_to_the_head():
    quiet = OrderFactory()
    OrderFactory.create_batch(5)
    page = read(limit=1, customer=quiet.customer)
    assert (ids(page), page.has_more, page.cursor.position) == ([quiet.pk], False, page.head)


@pytest.mark.parametrize(("serve_tests", "visible"), [(False, [0]), (True, [0, 1])])
def test_audiences_are_filtered_when_read(serve_tests, visible, settings):
    settings.CHANGES_SERVE_TEST_EVENTS = serve_tests
    made = [OrderFactory(audience=audience) for audience in ("public", "test", "private")]
    epochs.serve_test_events(serve_tests)
    page = read()
    assert ids(page) == [made[index].pk for index in visible]
    assert page.cursor.position == page.head


def test_a_cursor_is_good_only_where_this_history_has_an_event():
    OrderFactory.create_batch(2)
    page = read()
    [first, _], [last, _] = page.events
    assert read(Cursor(page.epoch, 0)).expiry is None
    good = read(limit=1).cursor
    assert read(good).expiry is None
    for tag in (0, good.tag + 1, page.cursor.tag):
        assert read(Cursor(page.epoch, first, tag)).expiry is Expiry.HISTORY
    assert read(good._replace(position=first - 1)).expiry is Expiry.HISTORY
    assert read(Cursor(page.epoch, last + 1)).expiry is Expiry.PAST_HEAD
    assert read(Cursor("0" * 16, first)).expiry is Expiry.EPOCH


def test_test_events_are_hidden_as_soon_as_the_setting_is_off(settings):
    settings.CHANGES_SERVE_TEST_EVENTS = True
    epochs.serve_test_events(True)
    order = OrderFactory(audience="test")
    assert ids(page := read()) == [order.pk]
    settings.CHANGES_SERVE_TEST_EVENTS = False
    assert ids(read()) == []
    assert read(page.cursor).expiry is Expiry.EPOCH


@postgres_only
def test_a_page_reads_no_more_rows_than_it_serves():
    OrderFactory(), number_all(feed := registry["orders"])
    columns = "uid, type, audience, occurred_at, record_type, record_id, subject, scope_keys"
    columns += ", payload"
    # Beside another feed's events, the index no longer follows the table's order.
    run(
        f"INSERT INTO changes_event ({columns}, feed, position) SELECT {columns},"
        " (ARRAY[feed, 'another'])[1 + mod(n, 2)], position - n"
        " FROM changes_event, generate_series(1, 20000) AS n"
    )
    run("ANALYZE changes_event")
    cursor = peek(feed, None, None, 10).cursor
    with CaptureQueriesContext(connection) as queries:
        assert len(peek(feed, cursor, None, 500).events) == 500
    plan = str(run(f"EXPLAIN ANALYZE {queries[0]['sql']}"))
    assert max(map(int, re.findall(r"rows=(\d+) loops", plan))) == 500
