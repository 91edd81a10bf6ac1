from typing import Any

import django.utils.timezone
from django.db import migrations, models


class CreateUnlessLeft(migrations.CreateModel):
    """`pg_restore --clean` of an older dump leaves the table. Its receivers are owed a resync."""

    def database_forwards(self, app_label: str, editor: Any, *states: Any) -> None:
        if "changes_webhook" not in editor.connection.introspection.table_names():
            super().database_forwards(app_label, editor, *states)


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        CreateUnlessLeft(
            name="Webhook",
            fields=[
                ("id", models.CharField(max_length=30, primary_key=True, serialize=False)),
                ("feed", models.CharField(max_length=40)),
                ("url", models.TextField(verbose_name="URL")),
                ("scope", models.TextField(blank=True)),
                ("scope_value", models.TextField(blank=True)),
                ("scope_key", models.UUIDField(null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("paused", models.TextField(blank=True)),
                ("secret", models.CharField(blank=True, max_length=60)),
                ("old_secret", models.CharField(blank=True, max_length=60)),
                ("rolled_at", models.BigIntegerField(default=0)),
                ("cursor", models.TextField()),
                ("position", models.BigIntegerField()),
                ("previous_cursor", models.TextField()),
                ("owed", models.TextField(blank=True)),
                ("holder", models.CharField(blank=True, max_length=16)),
                ("held_at", models.BigIntegerField(default=0)),
                ("failures", models.IntegerField(default=0)),
                ("failing_since", models.BigIntegerField(default=0)),
                ("retry_at", models.BigIntegerField(default=0)),
                ("last_error", models.TextField(blank=True)),
                ("attempts", models.JSONField(default=list)),
            ],
            options={
                "db_table": "changes_webhook",
                "default_permissions": ("view", "add", "change"),
            },
        ),
    ]
