from importlib import import_module
from typing import Any

from django.db import migrations, models

drop_triggers = import_module("changes.migrations.0002_outbox").drop_triggers


def drop_tickets(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute("DROP TABLE IF EXISTS changes_ticket, changes_loaded")
        editor.execute("DROP SEQUENCE IF EXISTS changes_commit_order")
        for name in ("take_ticket", "commit", "last_ticket", "next_writes", "is_whole"):
            editor.execute(f"DROP FUNCTION IF EXISTS changes_{name}")


def create_tickets(apps: Any, editor: Any) -> None:
    """See changes.capture.tickets. `migrate` adds their functions and trigger when it ends."""
    # `pg_restore --clean` of an older dump leaves them behind.
    drop_tickets(apps, editor)
    if editor.connection.vendor == "postgresql":
        editor.execute("CREATE SEQUENCE changes_commit_order")
        editor.execute(
            """CREATE TABLE changes_ticket (
                feed text, commit_order bigint, id bigint NOT NULL, queued timestamptz,
                PRIMARY KEY (feed, commit_order))"""
        )


def mark_forms(apps: Any, editor: Any) -> None:
    """As `form_of` now spells them. An older upkeep then leaves the new triggers alone."""
    heads = apps.get_model("changes", "Head").objects.using(editor.connection.alias)
    for feed, sources in heads.filter(sources__isnull=False).values_list("feed", "sources"):
        marked = {name: form and f"3:{form.rpartition(':')[2]}" for name, form in sources.items()}
        heads.filter(feed=feed).update(sources=marked)


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0005_confirmations"),
    ]

    operations = [
        # Readers lock the head before the outbox, and the other order could deadlock with them.
        migrations.AddField(
            model_name="head",
            name="watermark",
            field=models.JSONField(null=True),
        ),
        migrations.RunPython(mark_forms, migrations.RunPython.noop),
        migrations.RunPython(create_tickets, drop_tickets),
        # On SQLite, Django would copy the whole table to add this column.
        migrations.RunSQL(
            "ALTER TABLE changes_outbox ADD COLUMN ticket bigint DEFAULT 0 NOT NULL",
            "ALTER TABLE changes_outbox DROP COLUMN ticket",
            state_operations=[
                migrations.AddField(
                    model_name="outboxrow",
                    name="ticket",
                    field=models.BigIntegerField(db_default=0),
                ),
                migrations.AlterField(
                    model_name="outboxrow",
                    name="stamp",
                    field=models.CharField(db_column="stamp", max_length=16),
                ),
                migrations.RenameField("outboxrow", "stamp", "schema_hash"),
            ],
        ),
        migrations.RemoveIndex(model_name="outboxrow", name="outbox_feed"),
        migrations.AddIndex(
            model_name="outboxrow",
            index=models.Index(fields=["feed", "ticket", "id"], name="outbox_feed"),
        ),
        migrations.RunPython(migrations.RunPython.noop, drop_triggers),
    ]
