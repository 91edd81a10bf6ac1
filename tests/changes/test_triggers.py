"""What PostgreSQL's triggers record of tables and statements of every shape."""

import pytest
from django.db import connection
from django.db.models import F

from changes import install
from changes.capture import triggers
from changes.install import table_check, trigger_setup
from changes.log import rewrites
from changes.models import OutboxRow
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader
from tests.shop.models import Upload
from tests.support.api import postgres_only

pytestmark = [pytest.mark.django_db, postgres_only]

SHAPES = {
    "plain": "SELECT",
    "partitioned": """DROP TABLE shop_upload;
        CREATE TABLE shop_upload (id bigint PRIMARY KEY, status text, content bytea)
            PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF shop_upload FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF shop_upload DEFAULT""",
    "no primary key": "ALTER TABLE shop_upload DROP CONSTRAINT shop_upload_pkey",
}


@pytest.fixture
def watch(declare):
    def watch(shape="plain", **options):
        run(SHAPES.get(shape, shape))
        reader = Reader(declare(Upload, describing.fields("status"), exact=True, **options))
        Upload.objects.bulk_create([Upload(pk=1), Upload(pk=2)])
        return reader.skip()

    return watch


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("role", ["origin", "replica"])
def test_each_write_gives_one_event(watch, shape, role):
    reader = watch(shape, fields=["status"])
    run(f"SET LOCAL session_replication_role = {role}")
    Upload.objects.filter(pk=1).update(status="done")
    Upload.objects.update(content=b"not a listed field")
    Upload.objects.filter(pk=2).update(id=20)
    Upload.objects.filter(pk=1).delete()
    run("TRUNCATE shop_upload")
    told = [("updated", "1"), ("deleted", "2"), ("created", "20"), ("deleted", "1")]
    assert reader.told("id") == [*told, ("deleted", "20")]


def test_a_partition_that_is_written_directly(watch):
    reader = watch("partitioned")
    run("UPDATE low SET status = 'done' WHERE id = 1")
    assert reader.told("id", "status") == [("updated", "1", "done")]


def test_a_table_that_becomes_a_partition_is_watched_by_row(watch):
    reader = watch()
    run("""CREATE TABLE parent (LIKE shop_upload) PARTITION BY RANGE (id);
        ALTER TABLE parent ATTACH PARTITION shop_upload DEFAULT;
        UPDATE parent SET status = 'unseen' WHERE id = 1""")
    table_check.heal()
    run("UPDATE parent SET status = 'seen' WHERE id = 2")
    assert reader.told("status") == [("updated", "unseen"), ("updated", "seen")]


def test_triggers_that_were_all_enabled_again_record_a_write_once(watch):
    reader = watch()
    run("ALTER TABLE shop_upload DISABLE TRIGGER ALL; ALTER TABLE shop_upload ENABLE TRIGGER ALL")
    Upload.objects.filter(pk=1).update(status="done")
    assert reader.told() == [("updated",)]


@pytest.mark.parametrize(
    "statement",
    [
        """WITH gone AS (DELETE FROM shop_upload WHERE id = 1 RETURNING *)
        INSERT INTO shop_upload SELECT id, 'again', content FROM gone LIMIT 1""",
        "UPDATE shop_upload SET id = id - 1, status = id",
    ],
)
@pytest.mark.parametrize("shape", ["plain", "partitioned"])
def test_a_statement_that_frees_a_key_and_takes_it_again(watch, shape, statement):
    reader = watch(shape)
    run(statement)
    stored = {str(upload.pk): upload.status for upload in Upload.objects.all()}
    assert {id: data["status"] for id, data in reader.skip().copy.items()} == stored


@pytest.mark.parametrize("second", ["SET NULL", "CASCADE"])
@pytest.mark.parametrize("is_added_later", [False, True])
def test_foreign_keys_whose_actions_write_a_row_twice(watch, second, is_added_later):
    keys = f"""CREATE TABLE one (id text PRIMARY KEY); INSERT INTO one VALUES ('new'), ('other');
        ALTER TABLE shop_upload ALTER status DROP NOT NULL,
            ADD FOREIGN KEY (status) REFERENCES one ON DELETE SET NULL,
            ADD other text DEFAULT 'other' REFERENCES one ON DELETE {second}"""
    reader = watch("plain" if is_added_later else keys)
    if is_added_later:
        run(keys)
        table_check.heal()
    run("DELETE FROM one")
    last = "deleted" if second == "CASCADE" else "updated"
    told = [(change, status) for change, id, status in reader.told("id", "status") if id == "1"]
    assert told == [("updated", None), (last, None)]


@pytest.mark.parametrize("shape", ["plain", "partitioned"])
def test_a_column_whose_type_is_changed_by_hand_fails_no_write(watch, shape):
    reader = watch(shape)
    Upload.objects.filter(pk=1).update(status="before")
    run("ALTER TABLE shop_upload ALTER status TYPE varchar(50)")
    Upload.objects.filter(pk=2).update(status="after")
    assert reader.told("status") == [("updated", "before"), ("updated", "after")]


def test_the_write_of_a_projects_own_trigger_follows_its_cause(watch):
    reader = watch("""CREATE FUNCTION own() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            UPDATE shop_upload SET status = 'checked' WHERE id = NEW.id; RETURN NULL; END $$;
        CREATE TRIGGER own AFTER INSERT ON shop_upload FOR EACH ROW EXECUTE FUNCTION own()""")
    Upload.objects.create(pk=3)
    assert reader.told("status") == [("created", "new"), ("updated", "checked")]


@pytest.mark.parametrize("shape", ["plain", "partitioned"])
@pytest.mark.parametrize("column", ["status", "id"])
def test_a_column_that_is_renamed_by_hand_fails_no_write(watch, shape, column):
    reader, names = watch(shape), {"id": "id", "status": "status", column: "other"}
    run(f"ALTER TABLE shop_upload RENAME {column} TO other")
    run("INSERT INTO shop_upload VALUES (3, 'new', 'secret')")
    run("UPDATE shop_upload SET {status} = 'done' WHERE {id} = 1".format(**names))
    run("DELETE FROM shop_upload WHERE {id} = 2".format(**names))
    assert b"secret".hex() not in str(list(OutboxRow.objects.values()))
    run(f"ALTER TABLE shop_upload RENAME other TO {column}")
    reader.skip()
    table_check.heal()
    assert {id: it["status"] for id, it in reader.skip().copy.items()} == {"1": "done", "3": "new"}


@pytest.mark.parametrize("shape", ["plain", "partitioned"])
def test_a_column_that_is_not_listed_is_never_read(watch, shape):
    reader = watch(shape, fields=["status"])
    run("ALTER TABLE shop_upload ALTER content SET STORAGE EXTERNAL")
    Upload.objects.update(content=bytes(100_000))
    fetched = """SELECT sum(pg_stat_get_xact_blocks_fetched(reltoastrelid)) FROM pg_class
        WHERE relname IN ('shop_upload', 'low')"""
    before = run(fetched)
    Upload.objects.update(status="done")
    assert run(fetched) == before != [(0,)]
    assert reader.told("status") == [("updated", "done")] * 2


@pytest.mark.parametrize("takes_previous", [False, True])
def test_the_old_row_is_copied_only_for_a_function_that_takes_it(declare, takes_previous):
    describe = describing.fields("status")
    declare(Upload, (lambda it, change, previous: None) if takes_previous else describe)
    Upload.objects.create().save()
    assert bool(OutboxRow.objects.get(operation="update").old_image) == takes_previous


def test_a_statement_that_writes_no_row_takes_no_ticket(watch):
    watch()
    Upload.objects.filter(pk=9).update(status=F("status"))
    assert run("SELECT count(*) FROM changes_ticket WHERE feed LIKE 'feed%'") == [(0,)]


def test_new_triggers_replace_those_that_were_firing_without_a_repair(watch, monkeypatch):
    reader = watch("no primary key")
    run("ALTER TABLE shop_upload ADD PRIMARY KEY (id)")
    monkeypatch.setattr(rewrites, "repair", pytest.fail)
    assert "out of date" in run_check()
    install.after_migrate("default")
    Upload.objects.filter(pk=1).update(status="done")
    assert (run_check(), reader.told("status")) == ("", [("updated", "done")])


def test_a_virtual_column_is_read_from_the_stored_row(watch):
    if connection.pg_version < 180000:
        pytest.skip("needs PostgreSQL 18")
    reader = watch(fields=["status"])
    run("""ALTER TABLE shop_upload DROP status, ADD base text DEFAULT 'new',
        ADD status text GENERATED ALWAYS AS (upper(base)) VIRTUAL""")
    table_check.heal()
    reader.skip()
    Upload.objects.update(content=b"not a listed field")
    run("UPDATE shop_upload SET base = 'done' WHERE id = 1")
    assert reader.told("id", "status") == [("updated", "1", "DONE")]


def test_a_column_that_was_missing_at_migrate_is_not_read_as_null(watch):
    reader = watch()
    run("ALTER TABLE shop_upload RENAME status TO other")
    trigger_setup.install_triggers(())
    run("ALTER TABLE shop_upload RENAME other TO status")
    Upload.objects.filter(pk=1).update(status="done")
    assert reader.told("status") == [("updated", "done")]


def test_a_deferred_key_that_is_not_unique_for_a_while(watch):
    reader = watch("""ALTER TABLE shop_upload DROP CONSTRAINT shop_upload_pkey,
        ADD PRIMARY KEY (id) DEFERRABLE INITIALLY DEFERRED""")
    run("INSERT INTO shop_upload VALUES (1, 'twin', '')")
    run("UPDATE shop_upload SET status = status || '!' WHERE id = 1")
    assert OutboxRow.objects.filter(operation="update").count() == 2
    run("DELETE FROM shop_upload WHERE status = 'twin!'")
    assert reader.skip().copy["1"]["status"] == "new!"


def test_merge(watch):
    if connection.pg_version < 150000:
        pytest.skip("needs PostgreSQL 15")
    reader = watch()
    run("""MERGE INTO shop_upload USING generate_series(1, 3) AS n ON id = n
        WHEN MATCHED AND n = 1 THEN DELETE WHEN MATCHED THEN UPDATE SET status = 'done'
        WHEN NOT MATCHED THEN INSERT VALUES (n, 'new', '')""")
    assert sorted(reader.told("id")) == [("created", "3"), ("deleted", "1"), ("updated", "2")]


def test_the_right_to_use_a_triggers_function_is_revoked_again():
    allowed = """SELECT count(*) FROM pg_proc WHERE prorettype = 'trigger'::regtype
        AND proname LIKE 'changes%' AND has_function_privilege('public', oid, 'EXECUTE')"""
    run("GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public TO PUBLIC")
    assert run(allowed) != [(0,)]
    table_check.heal()
    assert run(allowed) == [(0,)]


def test_tables_that_were_made_without_migrations_get_their_tickets(watch):
    run("DROP TABLE changes_ticket, changes_loaded; DROP SEQUENCE changes_commit_order")
    run("DROP FUNCTION changes_is_whole")
    assert list(watch().copy) == ["1", "2"]


def run_check():
    return " ".join(triggers.faults())


def test_a_triggers_statements_are_never_compiled(watch):
    watch()
    run("SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL jit = on")
    run("ALTER TABLE changes_outbox ADD jit text DEFAULT current_setting('jit')")
    Upload.objects.update(status="done")
    assert run("SELECT jit FROM changes_outbox") == [("off",), ("off",)]
