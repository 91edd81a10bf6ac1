import psycopg
import pytest
from django.db import transaction

from changes.backends.postgresql.watermark import Sighting, Watermark, advance
from changes.models import Head
from changes.utils import sql
from tests.changes.reading import Reader
from tests.factories import OrderFactory
from tests.shop.models import Order
from tests.support.api import postgres_only
from tests.support.databases import another_connection
from tests.support.project import Project, manual

pytestmark = [pytest.mark.django_db(transaction=True), postgres_only]

# As if it had stalled while committing: its ticket is final, and not yet visible.
STALLED_COMMIT = """BEGIN; UPDATE shop_order SET total = 1;
    DELETE FROM changes_ticket;
    INSERT INTO changes_ticket SELECT feed, nextval('changes_commit_order'), ticket
    FROM changes_outbox"""


def test_it_passes_a_ticket_only_after_the_transactions_that_could_hold_a_lower_one():
    mark, cleared = Watermark(), []
    for xact, oldest_open in [(10, 10), (20, 15), (30, 15), (40, 20), (50, 21), (60, 60)]:
        mark = advance(mark, Sighting(xact * 100, xact, oldest_open), None)
        cleared.append(mark.cleared)
    assert cleared == [1000, 1000, 1000, 1000, 2000, 6000]
    assert advance(mark, Sighting(7000, 70, 70), 6500).cleared == 6499


def test_a_commit_that_stalls_after_taking_its_place_is_still_served():
    order, reader = OrderFactory(), Reader().skip()
    with another_connection() as slow:
        slow.execute(STALLED_COMMIT)
        for _ in range(4):
            OrderFactory()
            assert reader.told() == [("created",)]
        slow.execute("COMMIT")
    assert reader.told("id", "total") == [("updated", order.pk, 1)]


def test_it_does_not_hold_in_a_copy_of_the_database():
    OrderFactory()
    reader = Reader().skip()
    Head.objects.update(watermark=Head.objects.get(feed="orders").watermark | {"cleared": 10**15})
    Order.objects.update(total=1)
    assert reader.told("total") == [("updated", 1)]


def test_numbering_inside_an_older_transaction_does_not_move_it():
    OrderFactory()
    reader = Reader().skip()
    with another_connection() as slow:
        with transaction.atomic():
            sql.run("SELECT pg_current_xact_id()")
            slow.execute(STALLED_COMMIT)
            OrderFactory()
            assert reader.told() == [("created",)]
        slow.execute("COMMIT")
    assert reader.told("total") == [("updated", 1)]


BLOCKS_OF_A_POLL = """
import json
from django.contrib.auth.models import User
from django.db import connection, transaction
from changes.log import numbering, reading
from changes.utils.sql import run
from shop.feeds import orders
from shop.models import Order

def blocks():
    return run('''SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
        WHERE relname ~ 'ticket|outbox' ''')[0][0]

order, found = Order.objects.create(customer=User.objects.create()), []
for saves in (600, 3000):
    for _ in range(saves):
        order.save()
    numbering.number_all(orders)
    with transaction.atomic():
        reading.peek(orders)
        before = blocks()
        reading.peek(orders)
        found.append(int(blocks() - before))
print(json.dumps(found))
"""


def test_a_poll_steps_over_no_deleted_rows_while_an_old_snapshot_is_open(server, tmp_path):
    project = Project(tmp_path, server.url).add(manual())
    project.run("makemigrations", "shop")
    project.run("migrate")
    with psycopg.connect(server.url) as backup:
        backup.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT FROM shop_order")
        assert all(0 < blocks < 20 for blocks in project.python(BLOCKS_OF_A_POLL))
