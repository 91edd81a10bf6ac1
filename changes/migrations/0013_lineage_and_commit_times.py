"""Stores each epoch's lineage, and when each event's write was committed."""

from typing import Any

from django.db import migrations, models


def add_commit_time(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute("ALTER TABLE changes_ticket ADD COLUMN IF NOT EXISTS committed_at bigint")
        drop_next_writes(apps, editor)


def drop_next_writes(apps: Any, editor: Any) -> None:
    """Its columns change. `migrate` creates it again when it ends."""
    if editor.connection.vendor == "postgresql":
        editor.execute("DROP FUNCTION IF EXISTS changes_next_writes")


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0012_reads_and_audits"),
    ]

    operations = [
        migrations.AddField("epoch", "lineage", models.TextField(db_default="", editable=False)),
        # On SQLite, Django would copy the whole table to add this column.
        migrations.RunSQL(
            "ALTER TABLE changes_event ADD COLUMN committed_at bigint DEFAULT 0 NOT NULL",
            "ALTER TABLE changes_event DROP COLUMN committed_at",
            state_operations=[
                migrations.AddField("event", "committed_at", models.BigIntegerField(db_default=0))
            ],
        ),
        migrations.RunPython(add_commit_time, drop_next_writes),
    ]
