"""Each way of setting a project up wrongly is named, with its fix."""

import pytest
from django.core.checks import run_checks
from django.db import connection

from changes.utils.sql import run
from tests.changes import describing
from tests.shop.models import Upload
from tests.support.api import sqlite_only

pytestmark = pytest.mark.django_db


def hints():
    return {message.id: message.hint for message in run_checks(databases=["default"])}


def test_a_project_that_is_set_up_well_has_none():
    assert hints() == {}


def test_no_state_folder(settings):
    del settings.CHANGES_STATE_DIR
    assert "Set CHANGES_STATE_DIR" in hints()["changes.W002"]


class Elsewhere:
    def db_for_write(self, model, **hints):
        return "archive" if model.__name__ == "Order" else None


def test_a_tracked_model_on_another_database(settings):
    settings.DATABASE_ROUTERS = [Elsewhere()]
    assert "to 'default'" in hints()["changes.E003"]


@sqlite_only
def test_an_unfit_sqlite(monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    monkeypatch.delitem(connection.settings_dict["OPTIONS"], "transaction_mode")
    assert "Upgrade SQLite" in hints()["changes.E002"]
    assert "IMMEDIATE" in hints()["changes.W001"]


@pytest.mark.parametrize(
    ("in_transaction", "id"), [(False, "changes.E004"), (True, "changes.W005")]
)
def test_a_tracked_view(declare, monkeypatch, in_transaction, id):
    run("ALTER TABLE shop_upload RENAME TO uploads")
    run("CREATE VIEW shop_upload AS SELECT * FROM uploads")
    monkeypatch.setattr(Upload._meta, "managed", False)
    declare(Upload, describing.fields(), in_transaction=in_transaction)
    assert list(hints()) == [id]
