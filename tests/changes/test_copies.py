"""A PostgreSQL database that a dump or logical replication fills, and sequences that are behind."""

import subprocess
from contextlib import contextmanager

import psycopg
import pytest
from django.core.management import CommandError, call_command
from django.db import connection

from changes import install
from changes.backends import backend
from changes.backends.postgresql.load_state import MARKER
from changes.errors import RetryLater
from changes.install import table_check, trigger_setup
from changes.models import Epoch, OutboxRow, Rewrite
from changes.utils.sql import run
from tests.changes.reading import Reader, read, verify
from tests.factories import OrderFactory
from tests.shop.models import Order
from tests.support.api import postgres_only
from tests.support.environment import POSTGRES_URL
from tests.support.postgres import cluster
from tests.support.programs import program
from tests.support.waiting import eventually

pytestmark = [pytest.mark.django_db(transaction=True), postgres_only]

PSQL = ("-XqAt", "-v", "ON_ERROR_STOP=1")


def dump(*options):
    url = psycopg.conninfo.make_conninfo(POSTGRES_URL, dbname=connection.settings_dict["NAME"])
    command = [program("pg_dump"), "--no-owner", *options, url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class Server:
    def __init__(self, server):
        self.port = server.port

    def address(self, name):
        return f"host=127.0.0.1 port={self.port} user=postgres dbname={name}"

    def sql(self, name, statement):
        with psycopg.connect(self.address(name), autocommit=True) as other:
            cursor = other.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def create(self, name, script):
        self.sql("postgres", f"CREATE DATABASE {name}")
        command = [program("psql"), *PSQL, self.address(name)]
        subprocess.run(command, input=script, text=True, check=True, stdout=subprocess.DEVNULL)

    @contextmanager
    def using(self, name):
        """Django's connection leads to this database meanwhile."""
        usual = dict(connection.settings_dict)
        connection.close()
        connection.settings_dict.update(
            HOST="127.0.0.1", PORT=self.port, USER="postgres", NAME=name
        )
        try:
            yield
        finally:
            connection.close()
            connection.settings_dict.update(usual)

    def subscribe(self, name, tables):
        """To the database `origin`."""
        self.create(name, dump("--schema-only") if tables == "ALL TABLES" else dump())
        self.sql("origin", f"CREATE PUBLICATION {name} FOR {tables}")
        self.sql("origin", f"SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')")
        self.sql(
            name,
            f"""CREATE SUBSCRIPTION {name} CONNECTION '{self.address("origin")}'
            PUBLICATION {name} WITH (create_slot = false)""",
        )


@pytest.fixture(scope="module")
def own_server():
    workers = ["max_sync_workers_per_subscription=8", "max_logical_replication_workers=12"]
    limits = ["max_worker_processes=16", "max_replication_slots=20", "max_wal_senders=20"]
    with cluster(
        settings=["wal_level=logical", "wal_retrieve_retry_interval=20", *workers, *limits]
    ) as it:
        yield Server(it)


def test_logical_replication_and_its_cutover(own_server):
    own_server.create("origin", dump())

    def orders(name):
        return own_server.sql(name, "SELECT total FROM shop_order")

    def is_synchronized(name):
        # Tables become ready only as the log moves on.
        own_server.sql("origin", "SELECT pg_logical_emit_message(true, '', '')")
        return not own_server.sql(name, "SELECT 1 FROM pg_subscription_rel WHERE srsubstate != 'r'")

    with own_server.using("origin"):
        OrderFactory()
        reader = Reader().skip()
        Order.objects.update(total=1)
    own_server.subscribe("whole", "ALL TABLES")
    own_server.subscribe("part", "TABLE shop_order, shop_customer")
    eventually(lambda: is_synchronized("whole") and is_synchronized("part"))
    with own_server.using("origin"):
        Order.objects.update(total=2)
    eventually(lambda: orders("whole") == orders("part") == [(2,)])

    with own_server.using("part"):
        assert Reader().told("total") == [("created", 1), ("updated", 2)]
    tickets = "SELECT * FROM changes_ticket ORDER BY id"
    assert own_server.sql("whole", tickets) == own_server.sql("origin", tickets)
    with own_server.using("whole"):
        with pytest.raises(RetryLater):
            read()
        table_check.heal()
        call_command("migrate", verbosity=0)
        assert OutboxRow.objects.count() == 2

        run("ALTER SUBSCRIPTION whole DISABLE")
        table_check.heal()
        Order.objects.update(total=3)
        assert reader.told("total") == [("updated", 1), ("updated", 2), ("updated", 3)]
        assert (verify(), Epoch.objects.count()) == ([], 1)


def test_a_plain_dump_is_left_alone_until_it_has_loaded(own_server):
    OrderFactory()
    script = dump("--clean", "--if-exists")
    own_server.create("loaded", script)
    # Once the marker has gone, and just before the triggers.
    stops = [script.index("\n", script.index("DROP CONSTRAINT")), script.index("CREATE TRIGGER")]
    command = [program("psql"), *PSQL, own_server.address("loaded")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with own_server.using("loaded"), subprocess.Popen(command, text=True, **pipes) as psql:
        for start, stop in zip([0, *stops], stops, strict=False):
            print(f"{script[start:stop]}\nSELECT 'reached';", file=psql.stdin, flush=True)
            next(line for line in psql.stdout if "reached" in line)
            with pytest.raises(RetryLater):
                read()
            table_check.heal()
            with pytest.raises(CommandError, match="seems to be loading"):
                call_command("migrate", verbosity=0)
        psql.communicate(script[stops[-1] :])
        assert (psql.returncode, Reader().told()) == (0, [("created",)])


def test_migrate_puts_back_the_marker_of_a_load_that_stopped_short():
    run(f"ALTER TABLE changes_loaded DROP CONSTRAINT {MARKER}")
    assert backend.load_state.is_under_way()
    install.after_migrate("default")
    assert not backend.load_state.is_under_way()


def test_writes_under_a_commit_order_that_was_set_back_end_at_the_stored_state():
    OrderFactory()
    reader = Reader().skip()
    run("SELECT setval('changes_commit_order', nextval('changes_commit_order') + 2000)")
    Order.objects.update(total=1)
    run("SELECT setval('changes_commit_order', currval('changes_commit_order') - 1000)")
    Order.objects.update(total=2)
    table_check.heal()
    assert reader.told("total")[-1] == ("updated", 2)
    Order.objects.update(total=3)
    assert reader.told("total") == [("updated", 3)]


def test_sequences_that_were_never_used_are_advanced_without_a_repair():
    OrderFactory()
    reader = Reader().skip()
    Order.objects.update(total=1)
    for name in ("commit_order", "outbox_id_seq", "event_id_seq", "epoch_id_seq"):
        run(f"ALTER SEQUENCE changes_{name} RESTART")
    trigger_setup.put_back_triggers()
    assert not Rewrite.objects.exists()
    for total in (2, 3):
        Order.objects.update(total=total)
    assert reader.told("total") == [("updated", 1), ("updated", 2), ("updated", 3)]
    assert run("SELECT nextval('changes_epoch_id_seq') > max(id) FROM changes_epoch") == [(True,)]
