"""Stores each event's context and change, and the scopes that keep a record which has left one."""

from typing import Any

from django.db import migrations, models


def add_column(table: str, model: str, name: str, definition: str, field: Any) -> Any:
    """On SQLite, Django would copy the whole table to add a column with a default."""
    return migrations.RunSQL(
        f"ALTER TABLE {table} ADD COLUMN {name} {definition}",
        f"ALTER TABLE {table} DROP COLUMN {name}",
        state_operations=[migrations.AddField(model, name, field)],
    )


def drop_next_writes(apps: Any, editor: Any) -> None:
    """Its columns change. `migrate` creates it again when it ends."""
    if editor.connection.vendor == "postgresql":
        editor.execute("DROP FUNCTION IF EXISTS changes_next_writes")


TEXT = "text DEFAULT '' NOT NULL"


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0013_lineage_and_commit_times"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves it behind.
        migrations.RunSQL("DROP TABLE IF EXISTS changes_context", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="Context",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "feed",
                        "last",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("feed", models.CharField(max_length=40)),
                ("first", models.BigIntegerField()),
                ("last", models.BigIntegerField()),
                ("text", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
        add_column("changes_outbox", "outboxrow", "context", TEXT, models.TextField(db_default="")),
        add_column("changes_event", "event", "stays_in", TEXT, models.TextField(db_default="")),
        add_column(
            "changes_event",
            "event",
            "change",
            "varchar(7) DEFAULT '' NOT NULL",
            models.CharField(db_default="", max_length=7),
        ),
        migrations.AddField("event", "xact", models.BigIntegerField(null=True)),
        migrations.AddField("event", "context_at", models.BigIntegerField(null=True)),
        migrations.RunPython(drop_next_writes, drop_next_writes),
    ]
