"""Rows that the engine's role may not see are an error, and never a deletion."""

from uuid import uuid4

import pytest
from django.core.checks import run_checks
from django.core.management import CommandError
from django.db import DatabaseError

from changes import install
from changes.errors import Refusal
from changes.feeds import Change
from changes.log import audits, numbering, repairs
from changes.models import Event, HeldRecord
from changes.utils.sql import run
from tests.changes.reading import Reader, verify
from tests.shop.models import Customer, Invoice, Line, Product, Tag
from tests.support.api import postgres_only

pytestmark = [pytest.mark.django_db(transaction=True), postgres_only]


@pytest.fixture
def hide():
    """Hides a table's rows from a new role, and makes the connection that role's."""
    role, tables = f"app_{uuid4().hex}", []

    def hide(table):
        run(f"CREATE ROLE {role}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
        run(f"GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {role}")
        run(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; SET ROLE {role}")
        tables.append(table)

    yield hide
    for table in tables:
        run(f"RESET ROLE; DROP OWNED BY {role}; DROP ROLE {role}")
        run(f"ALTER TABLE {table} DISABLE ROW LEVEL SECURITY")


def describe(it, change):
    return Change(
        change, {"id": it.pk, "lines": it.lines.count(), "tags": it.memo and Tag.objects.count()}
    )


@pytest.fixture
def feed(declare):
    invoice = Invoice.objects.create(customer=Customer.objects.create())
    Line.objects.create(invoice=invoice, product=Product.objects.create())
    return declare(Invoice, describe, snapshot=True, related=["lines"])


@pytest.mark.parametrize("table", ["shop_invoice", "shop_line"])
def test_it_is_refused_by_the_check_by_migrate_and_by_a_repair(feed, hide, table):
    hide(table)
    [error] = [it for it in run_checks(databases=["default"]) if it.is_serious()]
    assert (error.id, table in error.msg) == ("changes.E007", True)
    with pytest.raises(CommandError, match="Row-level security"):
        install.after_migrate("default")
    for job in (lambda: repairs.repair(feed.sources[0]), lambda: audits.step(feed, 10)):
        with pytest.raises(Refusal, match="Row-level security"):
            job()
    assert "Row-level security" in verify()[0]
    assert Event.objects.filter(feed=feed.name).count() == 1


@pytest.mark.parametrize("table", ["shop_invoice", "shop_line", "shop_tag"])
def test_writes_wait_until_the_rows_can_be_seen(feed, hide, table):
    reader = Reader(feed).skip()
    Line.objects.create(invoice=Invoice.objects.get(), product=Product.objects.get())
    Tag.objects.create(), Invoice.objects.update(memo="with tags")
    hide(table)
    with pytest.raises(DatabaseError, match="row-level security"):
        numbering.number(feed)
    assert not HeldRecord.objects.exists()
    run("RESET ROLE")
    assert reader.told("lines", "tags") == [("updated", 2, 1)]
