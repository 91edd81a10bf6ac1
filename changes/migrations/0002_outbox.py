import secrets
from typing import Any

from django.db import migrations, models
from django.db.models.functions import Left, Now


def number_waiting_events(apps: Any, editor: Any) -> None:
    """From here on an event is stored with its position, and nothing looks for others."""
    alias = editor.connection.alias
    events, heads, entries = (
        apps.get_model("changes", name).objects.using(alias)
        for name in ("Event", "Head", "ScopeEntry")
    )
    waiting = events.filter(position=None)
    # A longer one does not fit in PostgreSQL's index.
    waiting.update(subject=Left("subject", 400))
    for feed in list(waiting.values_list("feed", flat=True).distinct()):
        heads.get_or_create(feed=feed)
        head = heads.select_for_update().annotate(now=Now()).get(feed=feed)
        position = max(head.position, head.reserved, int(head.now.timestamp() * 1e6))
        # Format 1 has only multiples of 11 as positions.
        position += 11 * secrets.randbelow(1000) - position % 11
        while batch := list(waiting.filter(feed=feed).order_by("id")[:1000]):
            for event in batch:
                event.position = position = position + 11
                events.filter(pk=event.pk).update(position=position)
            entries.bulk_create(
                entries.model(key=key, position=event.position)
                for event in batch
                for key in event.scope_keys.split()
            )
        heads.filter(feed=feed).update(position=position)


def mark_baselined(apps: Any, editor: Any) -> None:
    heads = apps.get_model("changes", "Head").objects.using(editor.connection.alias)
    heads.filter(baselined=True).update(sources=None)


def drop_triggers(apps: Any, editor: Any) -> None:
    """Without their outbox they would fail every write."""
    query = (
        "SELECT 'DROP TRIGGER ' || name FROM sqlite_master"
        f" WHERE type = 'trigger' AND name GLOB 'changes_{'[0-9a-f]' * 16}_*'"
    )
    if editor.connection.vendor == "postgresql":
        query = (
            "SELECT 'DROP FUNCTION ' || oid::regproc || ' CASCADE' FROM pg_proc"
            " WHERE proname ~ '^changes_[0-9a-f]{16}$' AND pg_function_is_visible(oid)"
        )
    with editor.connection.cursor() as cursor:
        cursor.execute(query)
        for (statement,) in cursor.fetchall():
            cursor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0001_initial"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves these behind.
        migrations.RunSQL(
            ["DROP TABLE IF EXISTS changes_outbox", "DROP TABLE IF EXISTS changes_description"],
            migrations.RunSQL.noop,
        ),
        migrations.RunPython(number_waiting_events, migrations.RunPython.noop),
        migrations.CreateModel(
            name="Description",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "feed",
                        "source",
                        "row_id",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("feed", models.CharField(max_length=40)),
                ("source", models.TextField()),
                ("row_id", models.TextField()),
                ("record_id", models.TextField()),
                ("scope_keys", models.TextField()),
                ("digest", models.CharField(max_length=32)),
                ("deletion", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="epoch",
            name="feed",
            field=models.CharField(blank=True, db_default="", max_length=40),
        ),
        # On SQLite, Django would copy the whole table to add this column.
        migrations.RunSQL(
            "ALTER TABLE changes_event ADD COLUMN scoped_only boolean DEFAULT false NOT NULL",
            "ALTER TABLE changes_event DROP COLUMN scoped_only",
            state_operations=[
                migrations.AddField(
                    model_name="event",
                    name="scoped_only",
                    field=models.BooleanField(
                        db_default=False, verbose_name="only for scopes that it left"
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="head",
            name="migrating_until",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="rewrite",
            name="token",
            field=models.CharField(db_default="", max_length=16),
        ),
        migrations.AddField(
            model_name="head",
            name="sources",
            field=models.JSONField(default=dict, null=True),
        ),
        migrations.RunPython(mark_baselined, migrations.RunPython.noop),
        migrations.RemoveField(
            model_name="head",
            name="baselined",
        ),
        migrations.CreateModel(
            name="OutboxRow",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("feed", models.CharField(max_length=40)),
                ("source", models.TextField()),
                ("link", models.TextField()),
                ("operation", models.CharField(max_length=8)),
                ("row_key", models.TextField()),
                ("old_image", models.TextField()),
                ("new_image", models.TextField()),
                ("stamp", models.CharField(max_length=16)),
                ("unsure", models.BooleanField()),
                ("described", models.TextField()),
                ("xact", models.BigIntegerField()),
                ("written", models.BigIntegerField()),
            ],
            options={
                "db_table": "changes_outbox",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["feed", "id"], name="outbox_feed"),
                    models.Index(fields=["row_key"], name="outbox_row"),
                    models.Index(
                        condition=models.Q(("operation", "conflict")),
                        fields=["source"],
                        name="outbox_conflict",
                    ),
                ],
            },
        ),
        migrations.RunPython(migrations.RunPython.noop, drop_triggers),
    ]
