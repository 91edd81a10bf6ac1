"""What users add to a copy's table stays, and released files go on."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from changes.client import ClientError, Conflict, Record, Refused, Unavailable
from tests.support.services import filled, small_disk
from tests.support.stores import SQLiteStore
from tests.support.waiting import eventually

sqlite, postgresql = pytest.mark.stores("sqlite"), pytest.mark.stores("postgresql")
RELEASED = """
CREATE TABLE records (type TEXT NOT NULL, id TEXT NOT NULL, data TEXT NOT NULL,
    PRIMARY KEY (type, id));
CREATE INDEX reports ON records (json_extract(data, '$.note_id')) WHERE type = 'report';
CREATE TABLE unconfirmed (type TEXT, id TEXT, PRIMARY KEY (type, id)) WITHOUT ROWID;
CREATE TABLE mirror (url TEXT, cursor_param TEXT, cursor TEXT, has_traces INTEGER);
CREATE TRIGGER traces AFTER DELETE ON records BEGIN UPDATE mirror SET has_traces = 1; END;
PRAGMA application_id = 1178882893;
PRAGMA user_version = 1;
"""


@sqlite
@pytest.mark.parametrize(
    ("cursor", "unconfirmed", "first_read"),
    [("0.3", "", "0.3"), ("0.7.3", "x4", "0.7.3"), ("", "012x4", "snapshot")],
)
def test_a_released_file_goes_on_even_in_a_resync(
    source, store, worker, cursor, unconfirmed, first_read
):
    store.run(f"{RELEASED} INSERT INTO mirror VALUES ('a feed', 'cursor', '{cursor}', 0)")
    for id in {*"012", *unconfirmed}:
        store.write(id, {"at": int(id) if id in "012" else "old"})
    for id in unconfirmed:
        store.run(f"INSERT INTO unconfirmed VALUES ('t', '{id}')")
    reads = []
    source.before_read = reads.append
    worker().catch_up()
    assert (store.seen(), reads[0]) == (source.records, first_read)


@sqlite
def test_users_triggers_see_only_the_differences_of_a_rebuild(source, store, mirror):
    store.run("CREATE TABLE told (what)")
    for verb, row in [("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")]:
        store.run(
            f"CREATE TRIGGER on_{verb} AFTER {verb} ON records"
            f" BEGIN INSERT INTO told VALUES ('{verb} ' || {row}.id); END"
        )
    source.put(1, 9)
    source.delete(2)
    mirror.rebuild()
    mirror.catch_up()
    with closing(sqlite3.connect(store.target)) as file:
        told = sorted(what for (what,) in file.execute("SELECT * FROM told"))
    assert told == ["DELETE 2", "INSERT 9", "UPDATE 1"]


@sqlite
def test_a_full_disk_loses_nothing(source, store, worker):
    with small_disk(1) as disk:
        if not disk:
            pytest.skip("needs root")
        store = SQLiteStore(disk)
        (mirror := worker(store.target)).catch_up()
        source.put(1, 9, text="x" * 20_000)
        with filled(disk), pytest.raises(Unavailable, match="full"):
            mirror.step()
        mirror.catch_up()
        assert store.seen() == source.records


@postgresql
def test_users_indexes_views_grants_and_columns_survive_a_rebuild(source, store, mirror):
    table = store.table
    store.run(
        f"""ALTER TABLE {table} ADD epoch int GENERATED ALWAYS AS ((data->>'epoch')::int) STORED;
        CREATE INDEX {table}_epoch ON {table} (epoch);
        CREATE VIEW {table}_view AS SELECT sum(epoch) FROM {table};
        GRANT SELECT ON {table} TO PUBLIC"""
    )
    source.restore(*range(4, 9))
    mirror.catch_up()
    assert store.run(
        f"""SELECT sum, to_regclass('{table}_epoch') IS NOT NULL,
        has_table_privilege('public', '{table}', 'SELECT') FROM {table}_view"""
    ) == [(5, True, True)]


@postgresql
def test_another_programs_table_is_left_alone(store, worker):
    store.run(f"CREATE TABLE {store.table} AS SELECT 1 AS id")
    with pytest.raises(ClientError, match="another program's"):
        worker().step()
    assert store.run(f"SELECT id, to_regclass('{store.table}__mirror') FROM {store.table}") == [
        (1, None)
    ]


@postgresql
def test_a_tables_name_is_only_a_name(source, store, worker):
    store.run(f"CREATE SCHEMA {store.table}")
    worker(f"{store.target}.My%20%22x%22;%7B0%7D'&application_name=a%20b").catch_up()
    assert store.run(f"""SELECT count(*) FROM {store.table}."My ""x"";{{0}}'" """) == [(7,)]


@postgresql
def test_a_nul_character_is_named_as_the_cause(source, store, mirror):
    source.put("nul", text="\0")
    with pytest.raises(Refused, match="'t:nul': 'PostgreSQL cannot store a NUL character'"):
        mirror.step()


def waits_for_a_lock(store):
    """How many sessions wait for one that is using the table."""
    return store.run(
        "SELECT count(*) FROM pg_stat_activity WHERE pg_blocking_pids(pid) && ARRAY("
        f"SELECT pid FROM pg_stat_activity WHERE query ~ '{store.table}')"
    )[0][0]


@postgresql
def test_of_two_writes_at_the_same_moment_one_fails(store, mirror, worker):
    checkpoint = mirror.load().next()
    with ThreadPoolExecutor() as pool, psycopg.connect(store.url) as other:
        other.execute(f"LOCK {store.table} IN SHARE MODE")
        writes = [
            pool.submit(worker().destination.apply, [Record("t", id, {})], checkpoint)
            for id in "ab"
        ]
        eventually(lambda: waits_for_a_lock(store) == 2)
    assert {type(it.exception()) for it in writes} == {type(None), Conflict}


@postgresql
def test_a_delete_that_overlaps_a_write_is_noticed(source, store, mirror):
    source.put(9)
    with psycopg.connect(store.url) as other, ThreadPoolExecutor() as pool:
        other.execute(f"DELETE FROM {store.table}")
        # Holds up a step that has found the table whole, and is about to write.
        other.execute(f"INSERT INTO {store.table} VALUES ('t', '9', '0')")
        step = pool.submit(mirror.step)
        eventually(lambda: step.done() or waits_for_a_lock(store))
        other.commit()
    step.result()
    mirror.catch_up()
    assert store.seen() == source.records


@pytest.mark.stores("sqlite", "postgresql")
def test_a_rebuilds_table_that_is_emptied_is_filled_again(source, store, mirror):
    mirror.rebuild()
    mirror.step()
    store.run(f"DELETE FROM {store.rebuild}")
    mirror.catch_up()
    assert store.seen() == source.records


@pytest.mark.stores("postgresql")
def test_a_roles_statement_timeout_does_not_end_a_copy(source, store, mirror, worker):
    store.run(
        f"""CREATE FUNCTION {store.table}() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(0.7); RETURN NULL; END';
        CREATE TRIGGER slow BEFORE INSERT ON {store.table} EXECUTE FUNCTION {store.table}()"""
    )
    source.restore(1, 2)
    worker(f"{store.target}&options=-cstatement_timeout%3D500").catch_up()
    assert store.seen() == source.records
