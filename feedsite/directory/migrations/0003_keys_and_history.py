from itertools import islice
from typing import Any

from django.db import migrations, models


def begin_with_events(apps: Any, editor: Any) -> None:
    """They tell what changed and when, but not who did it."""
    events, entries, claims = (
        apps.get_model(label).objects.using(editor.connection.alias)
        for label in ("changes.Event", "directory.HistoryEntry", "directory.Claim")
    )
    told = events.filter(feed="directory").order_by("position")
    rows = told.values_list("record_id", "type", "occurred_at").iterator(1000)
    while chunk := list(islice(rows, 1000)):
        entries.bulk_create(
            entries.model(
                record=record,
                at=at,
                change=type.partition(".")[2].replace("updated", "bundle set"),
                by="unknown",
            )
            for record, type, at in chunk
        )
    for id, reason in claims.exclude(reason="").values_list("id", "reason"):
        last = entries.filter(record=id, change="verified").order_by("id").last()
        entries.filter(pk=last and last.pk).update(reason=reason)


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0004_snapshots"),
        ("directory", "0002_outdated_bundles"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves this behind.
        migrations.RunSQL("DROP TABLE IF EXISTS directory_historyentry", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="HistoryEntry",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("record", models.CharField(max_length=30)),
                ("at", models.DateTimeField()),
                ("change", models.CharField(max_length=40)),
                ("detail", models.TextField(blank=True)),
                (
                    "by",
                    models.CharField(
                        choices=[
                            ("operator", "Operator"),
                            ("command", "Command"),
                            ("key", "Key"),
                            ("recheck", "Recheck"),
                            ("restore", "Restore"),
                            ("unknown", "Unknown"),
                        ],
                        max_length=8,
                    ),
                ),
                ("name", models.CharField(blank=True, max_length=150)),
                ("reason", models.TextField(blank=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="organization",
            name="key_hash",
            field=models.CharField(blank=True, db_default="", default="", max_length=64),
        ),
        migrations.AlterField(
            model_name="binding",
            name="turn",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AddConstraint(
            model_name="organization",
            constraint=models.UniqueConstraint(
                condition=models.Q(("key_hash", ""), _negated=True),
                fields=("key_hash",),
                name="organization_key",
            ),
        ),
        migrations.AddIndex(
            model_name="historyentry",
            index=models.Index(fields=["record", "id"], name="history_record"),
        ),
        migrations.RunPython(begin_with_events, migrations.RunPython.noop),
    ]
