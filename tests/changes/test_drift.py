"""Changes to a table that fire no trigger are noticed, and harmless ones ask for no repair."""

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from changes import install
from changes.backends import backend
from changes.capture import triggers
from changes.install import drift, table_check, trigger_setup
from changes.models import Fingerprint, Head, Rewrite
from changes.utils import catalog_cache
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader
from tests.shop.models import Upload
from tests.support.api import postgres_only
from tests.support.databases import another_connection
from tests.support.waiting import eventually, in_thread

pytestmark = pytest.mark.django_db

PARTITIONED = """DROP TABLE shop_upload;
    CREATE TABLE shop_upload (id bigint PRIMARY KEY, status text, content bytea)
        PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF shop_upload FOR VALUES FROM (0) TO (10)"""
INHERITED = "CREATE TABLE child () INHERITS (shop_upload); INSERT INTO child VALUES (7, 'old', '')"
HIGH = "FOR VALUES FROM (10) TO (20)"
CREATE = f"CREATE TABLE high PARTITION OF shop_upload {HIGH}"
LOOSE = "CREATE TABLE high (LIKE shop_upload)"
ATTACH = f"ALTER TABLE shop_upload ATTACH PARTITION high {HIGH}"
FILL = "INSERT INTO high VALUES (11, 'new', '')"
CHILD = "CREATE TABLE high () INHERITS (shop_upload)"
DETACH = "ALTER TABLE shop_upload DETACH PARTITION low"
REATTACH = "ALTER TABLE shop_upload ATTACH PARTITION low FOR VALUES FROM (0) TO (10)"
REWRITE = "ALTER TABLE shop_upload ALTER status TYPE text USING upper(status)"
DISABLED = [
    "ALTER TABLE low DISABLE TRIGGER USER",
    "INSERT INTO low VALUES (3, 'new', '')",
    'ALTER TABLE low ENABLE ALWAYS TRIGGER "0_{name}_rows"',
]


@pytest.fixture
def watch(declare):
    def watch(shape="SELECT 1", **options):
        run(shape)
        reader = Reader(declare(Upload, describing.fields("status"), **options))
        Upload.objects.bulk_create([Upload(pk=1), Upload(pk=2)])
        return reader.skip()

    return watch


def apply(statements):
    [name] = [capture.name for capture in triggers.declared() if capture.model is Upload]
    for statement in statements:
        # A savepoint gives it a transaction id of its own.
        with transaction.atomic():
            run(statement.format(name=name))


def is_level(reader):
    stored = {str(upload.pk): upload.status for upload in Upload.objects.all()}
    return {id: data["status"] for id, data in reader.skip().copy.items()} == stored


def asks_for_repair():
    assert trigger_setup.is_installed()
    trigger_setup.put_back_triggers()
    return Rewrite.objects.exists()


@postgres_only
@pytest.mark.parametrize(
    ("shape", "statements"),
    [
        (PARTITIONED, ["DROP TABLE low"]),
        (PARTITIONED, ["TRUNCATE low"]),
        (PARTITIONED, [DETACH, "DELETE FROM low WHERE id = 1", REATTACH]),
        (PARTITIONED, [f"{LOOSE}; {FILL}; {ATTACH}"]),
        (PARTITIONED, [CREATE, FILL, "TRUNCATE high"]),
        (PARTITIONED, DISABLED),
        ("SELECT 1", [REWRITE]),
        ("SELECT 1", ["ALTER TABLE shop_upload DROP status, ADD status text DEFAULT 'other'"]),
        ("SELECT 1", [CHILD, FILL]),
        (INHERITED, ["DROP TABLE child"]),
        (INHERITED, ["ALTER TABLE child NO INHERIT shop_upload"]),
    ],
)
def test_readers_are_brought_level(watch, shape, statements):
    reader = watch(shape)
    apply(statements)
    assert not is_level(reader)
    table_check.heal()
    assert is_level(reader)
    assert (asks_for_repair(), list(triggers.faults())) == (False, [])


@postgres_only
@pytest.mark.parametrize("append_only", [False, True])
@pytest.mark.parametrize(
    "statements", [[CREATE, FILL], [LOOSE, ATTACH], ["ALTER TABLE low RENAME TO lower"]]
)
def test_a_partition_that_brings_no_unseen_row_needs_no_repair(watch, statements, append_only):
    reader = watch(PARTITIONED, append_only=append_only)
    apply(statements)
    assert not asks_for_repair()
    assert is_level(reader)


@postgres_only
@pytest.mark.parametrize(
    ("shape", "statements", "matters"),
    [
        (PARTITIONED, ["DROP TABLE low"], False),
        (PARTITIONED, [LOOSE, FILL, ATTACH], True),
        (PARTITIONED, DISABLED, True),
        ("SELECT 1", ["CLUSTER shop_upload USING shop_upload_pkey"], False),
        ("SELECT 1", [CHILD], False),
        ("SELECT 1", [CHILD, FILL], True),
        (INHERITED, ["DROP TABLE child"], False),
    ],
)
def test_only_added_rows_matter_to_an_append_only_source(watch, shape, statements, matters):
    watch(shape, append_only=True)
    apply(["SET CONSTRAINTS ALL IMMEDIATE", *statements])
    assert asks_for_repair() == matters


@postgres_only
@pytest.mark.parametrize("append_only", [False, True])
def test_a_copy_of_the_database_is_repaired_unless_that_could_cost_an_epoch(watch, append_only):
    watch(append_only=append_only)
    for stored in Fingerprint.objects.all():
        tables = {f"1{oid}": table for oid, table in stored.value["tables"].items()}
        stored.value |= {"catalog": "other", "tables": tables}
        stored.save()
    drift.note_changes()
    assert Rewrite.objects.filter(label__startswith="shop.upload@").exists() != append_only


def test_a_column_that_is_replaced_by_hand_is_noticed(watch):
    reader = watch()
    run("ALTER TABLE shop_upload RENAME status TO former")
    run("ALTER TABLE shop_upload ADD status varchar(9) DEFAULT 'other'")
    table_check.heal()
    assert reader.told("status") == [("updated", "other")] * 2


def test_a_check_that_finds_nothing_writes_nothing(watch, django_assert_max_num_queries):
    watch()
    with django_assert_max_num_queries(1000) as queries:
        drift.note_changes()
    assert {query["sql"].split()[0] for query in queries} <= {"SELECT", "WITH"}


def test_migrate_forgets_a_table_that_is_no_longer_watched(watch):
    count, reader = Fingerprint.objects.count(), watch()
    assert Fingerprint.objects.count() == count + 1
    reader.feed.sources = []
    install.after_migrate("default")
    assert Fingerprint.objects.count() == count


@postgres_only
def test_a_child_is_watched_like_its_parent(watch):
    reader = watch(f"{INHERITED}; CREATE TABLE grandchild (more text) INHERITS (child)")
    run("INSERT INTO grandchild VALUES (8, 'old', '')")
    Upload.objects.filter(pk=7).update(status="paid")
    assert reader.told("id") == [("created", "8"), ("updated", "7")]
    run("TRUNCATE ONLY shop_upload")
    assert reader.told("id") == [("deleted", "1"), ("deleted", "2")]
    run("TRUNCATE shop_upload")
    assert reader.told("id") == [("deleted", "7"), ("deleted", "8")]


@postgres_only
def test_a_row_that_is_copied_to_a_child_and_then_deleted_stays(watch):
    reader = watch(INHERITED)
    run("INSERT INTO child TABLE ONLY shop_upload; DELETE FROM ONLY shop_upload")
    assert is_level(reader)


@postgres_only
def test_triggers_follow_the_children(watch):
    reader = watch(INHERITED)
    apply([CHILD, "ALTER TABLE child NO INHERIT shop_upload"])
    table_check.heal()
    reader.skip()
    apply([FILL, "UPDATE child SET status = 'unrelated'"])
    assert reader.told("id") == [("created", "11")]


@pytest.fixture
def committed(transactional_db):
    """Puts the table of uploads back after a test that commits another in its place."""
    run("ALTER TABLE shop_upload RENAME TO original")
    run("CREATE TABLE shop_upload AS SELECT * FROM original")
    yield
    kind = "TABLE" if backend.triggers.columns("shop_upload") else "VIEW"
    run(f"DROP {kind} shop_upload")
    run("DROP TABLE IF EXISTS behind")
    run("ALTER TABLE original RENAME TO shop_upload")


@postgres_only
def test_a_check_that_finds_nothing_waits_for_no_lock(committed, watch):
    watch(PARTITIONED)
    with another_connection() as other, other.transaction():
        other.execute("LOCK TABLE shop_upload")
        in_thread(trigger_setup.put_back_triggers).result(timeout=20)
    assert trigger_setup.is_installed()


@postgres_only
def test_a_check_asks_for_no_lock_that_would_queue_readers_behind_pg_repack(committed, watch):
    watch("ALTER TABLE shop_upload ADD CONSTRAINT own_key PRIMARY KEY (id)")
    run("""CREATE OR REPLACE FUNCTION repack() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER repack AFTER INSERT OR UPDATE OR DELETE ON shop_upload
            FOR EACH ROW EXECUTE FUNCTION repack()""")
    with another_connection() as other, other.transaction():
        other.execute("LOCK TABLE shop_upload IN ACCESS SHARE MODE")
        # A request for the lock would time out, and raise.
        table_check.check_tables()
        assert list(triggers.faults())
    table_check.check_tables()
    assert list(triggers.faults()) == []
    run("DROP FUNCTION repack CASCADE")


@postgres_only
def test_a_check_of_an_unchanged_catalog_asks_nothing_about_each_table(committed, watch):
    def statements():
        with CaptureQueriesContext(connection) as queries:
            table_check.check_tables()
        return len(queries)

    watch(), catalog_cache.discard()
    assert statements() > 2 * statements()
    run("ALTER TABLE shop_upload DISABLE TRIGGER USER")
    table_check.check_tables()
    assert list(triggers.faults()) == []


@postgres_only
def test_a_partition_that_came_and_went_between_two_checks(committed, watch):
    reader = watch(PARTITIONED)
    with another_connection() as other:
        other.execute(f"{CREATE}; {FILL}")
        reader.skip()
        other.execute("DROP TABLE high")
    eventually(lambda: table_check.heal() or is_level(reader))


@postgres_only
def test_a_truncate_that_sees_an_old_snapshot(committed, watch):
    reader = watch()
    with another_connection() as other:
        other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        Upload.objects.create(pk=3)
        other.execute("TRUNCATE shop_upload; COMMIT")
    assert not is_level(reader)
    table_check.heal()
    assert is_level(reader)


@pytest.fixture
def view(committed, declare, monkeypatch):
    def view(**options):
        run("ALTER TABLE shop_upload RENAME TO behind")
        run("CREATE VIEW shop_upload AS SELECT * FROM behind")
        feed = declare(Upload, describing.fields("status"), in_transaction=True, **options)
        with another_connection() as other:
            other.execute("INSERT INTO behind VALUES (1, 'new', NULL)")
        return Reader(feed)

    return view


def test_the_tables_behind_a_view_are_watched_but_not_too_often(view, monkeypatch):
    reader = view()
    assert not asks_for_repair()
    monkeypatch.setattr(drift, "VIEW_SECONDS", 0)
    eventually(lambda: table_check.heal() or is_level(reader))


def test_a_view_starts_no_epochs(view, monkeypatch):
    Head.objects.filter(feed=view(append_only=True).feed.name).update(pruned=1, position=1)
    monkeypatch.setattr(drift, "VIEW_SECONDS", 0)
    before = list(Fingerprint.objects.order_by("pk").values())
    eventually(
        lambda: asks_for_repair() or list(Fingerprint.objects.order_by("pk").values()) != before
    )
    assert not Rewrite.objects.exists()
