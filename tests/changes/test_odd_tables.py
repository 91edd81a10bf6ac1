"""Names that need quoting, and what SQLite's triggers must put up with."""

import sqlite3
from contextlib import closing

import pytest
from django.apps import apps

from changes.backends.postgresql import tickets
from changes.capture import images, triggers
from changes.capture.tables import UNFIT, captures
from changes.install import table_check
from changes.models import OutboxRow
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader
from tests.shop.models import Oddity, Upload
from tests.support.api import postgres_only, sqlite_only

pytestmark = pytest.mark.django_db


def test_long_quoted_and_upper_case_names_are_copied(declare):
    reader = Reader(declare(Oddity, describing.fields("quoted")))
    Oddity.objects.create(quoted="a")
    Oddity.objects.update(quoted="c")
    assert not OutboxRow.objects.filter(schema_hash=UNFIT).exists()
    assert reader.told("quoted") == [("created", "a"), ("updated", "c")]
    assert list(triggers.faults()) == []


@postgres_only
def test_a_name_cannot_end_a_functions_body():
    assert run(f"SELECT {tickets.dollar_quoted(body := '$body$ $body_$;')}") == [(body,)]


@sqlite_only
@pytest.mark.parametrize("default", ["'new'", '"new"', "new", "('n' || 'ew')"])
@pytest.mark.parametrize("indexed", ["status", "upper(status)"])
@pytest.mark.parametrize(
    "statement",
    [
        "REPLACE INTO shop_upload VALUES (3, NULL, '')",
        "UPDATE OR REPLACE shop_upload SET status = NULL WHERE id = 2",
    ],
)
def test_a_row_that_replace_removes_by_way_of_a_default(declare, default, indexed, statement):
    run("DROP TABLE shop_upload")
    status = f"status NOT NULL DEFAULT {default}"
    run(f"CREATE TABLE shop_upload (id integer PRIMARY KEY, {status}, content)")
    run(f"CREATE UNIQUE INDEX one_each ON shop_upload ({indexed})")
    reader = Reader(declare(Upload, describing.fields("status")))
    Upload.objects.bulk_create([Upload(pk=1), Upload(pk=2, status="other")])
    reader.skip()
    run(statement)
    assert ("deleted", "1") in reader.told("id")
    assert "1" not in reader.copy


@sqlite_only
def test_a_writer_that_does_not_trust_the_schema(declare):
    source = declare(Upload, describing.fields("status")).sources[0]
    # A JSONField's own check may be refused to such a writer, so the other apps' tables stay out.
    tables = {
        model._meta.db_table for model in [*apps.get_app_config("changes").get_models(), Upload]
    }
    entries = run(
        "SELECT tbl_name, sql FROM sqlite_master WHERE sql NOTNULL ORDER BY type != 'table'"
    )
    with closing(sqlite3.connect(":memory:")) as other:
        other.execute("PRAGMA trusted_schema = OFF")
        other.executescript(";".join(statement for table, statement in entries if table in tables))
        other.execute("INSERT INTO shop_upload VALUES (1, ?, x'00')", [text := 'a\0"\\\n'])
        [(image,)] = other.execute("SELECT CAST(new_image AS blob) FROM changes_outbox")
    assert images.read(captures(source)[""], [image]) == [[1, text, b"\0"]]


@sqlite_only
def test_healing_mends_triggers_that_name_a_column_which_has_gone(declare):
    reader = Reader(declare(Upload, describing.fields("status")))
    run("ALTER TABLE shop_upload RENAME status TO former")
    run("ALTER TABLE shop_upload ADD status text")
    table_check.heal()
    run("INSERT INTO shop_upload (former, status, content) VALUES ('wrong', 'right', '')")
    assert reader.told("status") == [("created", "right")]
