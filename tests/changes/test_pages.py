import pytest
from django.core.management import call_command
from django.db import ProgrammingError, connection, transaction

from changes.feeds import Change, registry
from changes.log.cursors import Cursor
from changes.log.numbering import number_all
from changes.log.reading import Expiry, peek
from changes.recovery import epochs
from changes.utils.sql import run
from feedsite.ops.database.outages import is_outage
from tests.changes.reading import ids, read
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import Ticket
from tests.support.api import postgres_only
from tests.support.waiting import eventually, in_thread

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("scoped", [False, True])
def test_a_page_and_its_cursor_check_are_one_statement(scoped, django_assert_num_queries):
    customer = CustomerFactory()
    made = OrderFactory.create_batch(3, customer=customer)
    scope = customer if scoped else None
    cursor = read(limit=1, customer=scope).cursor
    with django_assert_num_queries(1):
        assert ids(read(cursor, customer=scope)) == [order.pk for order in made[1:]]


def work_of_a_page(*arguments):
    """In blocks that PostgreSQL fetches, or tens of SQLite's instructions."""
    if connection.vendor == "sqlite":
        steps = []
        connection.connection.set_progress_handler(lambda: steps.append(1), 10)
        peek(*arguments)
        connection.connection.set_progress_handler(None, 0)
        return len(steps)
    blocks = """SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
        WHERE relnamespace = 'public'::regnamespace"""
    [(before,)] = run(blocks)
    peek(*arguments)
    return run(blocks)[0][0] - before


def test_a_page_takes_no_more_work_once_the_tables_have_grown(declare):
    """PostgreSQL keeps the plans that it made for the small tables."""
    feed = declare(
        Ticket,
        lambda ticket, change: Change(change, {"id": ticket.pk}, scopes={"all": ["yes"]}),
        scopes=["all"],
        snapshot=True,
    )
    work = []
    for codes in (range(5), range(5, 2000)):
        Ticket.objects.bulk_create(Ticket(code=code) for code in codes)
        number_all(feed)
        page = peek(feed, None, None, 2)
        assert len(page.events) == 2
        cursors = (page.cursor, page.end, page.end._replace(place=page.cursor.position))
        keys = (None, feed.scope_key("all", "yes"))
        work.append([work_of_a_page(feed, cursor, key, 2) for cursor in cursors for key in keys])
    assert all(0 < after < 2 * before + 15 for before, after in zip(*work, strict=True)), work


@postgres_only
@pytest.mark.django_db(transaction=True)
def test_a_read_that_waits_for_a_rewritten_table_finds_its_rows():
    """To a snapshot from before the wait, that table would be empty."""
    order = OrderFactory()
    number_all(registry["orders"])
    with transaction.atomic():
        run("ALTER TABLE changes_event ALTER tag TYPE bigint USING tag + 0")
        page = in_thread(read)
        waiters = "pg_locks WHERE relation = 'changes_event'::regclass AND NOT granted"
        eventually(lambda: run(f"SELECT 1 FROM {waiters}"))
    assert ids(page.result()) == [order.pk]


@postgres_only
def test_migrate_puts_back_the_function_that_reads_pages():
    [(function,)] = run("SELECT proname FROM pg_proc WHERE proname ~ '^changes_page_'")
    run(f"DROP FUNCTION {function}")
    with pytest.raises(ProgrammingError) as missing, transaction.atomic():
        read()
    # As while a dump is loaded, when readers are to get 503.
    assert is_outage(missing.value)
    call_command("migrate", verbosity=0)
    assert ids(read()) == []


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
    rows = """SELECT pg_stat_get_xact_tuples_returned('changes_event'::regclass)
        + pg_stat_get_xact_tuples_returned('event_position'::regclass)"""
    [(before,)] = run(rows)
    assert len(peek(feed, cursor, None, 500).events) == 500
    # And the cursor's own event.
    assert run(rows) == [(before + 501,)]
