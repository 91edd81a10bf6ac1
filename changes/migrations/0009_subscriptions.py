import django.utils.timezone
from django.db import migrations, models

import changes.utils.fields


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0008_forgetting"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves it behind.
        migrations.RunSQL("DROP TABLE IF EXISTS changes_subscription", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="Subscription",
            fields=[
                ("feed", models.CharField(max_length=40)),
                ("scope", models.TextField(blank=True)),
                ("scope_value", models.TextField(blank=True)),
                ("scope_key", models.UUIDField(null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("paused", models.TextField(blank=True)),
                ("identity", models.CharField(db_default="", max_length=32)),
                ("cursor", models.TextField()),
                ("position", models.BigIntegerField()),
                ("started_at", models.BigIntegerField(db_default=0, default=0)),
                ("owed", models.TextField(blank=True)),
                ("holder", models.CharField(blank=True, max_length=16)),
                ("held_at", models.BigIntegerField(default=0)),
                ("failures", models.IntegerField(default=0)),
                ("failing_since", models.BigIntegerField(default=0)),
                ("retry_at", models.BigIntegerField(default=0)),
                ("last_error", models.TextField(blank=True)),
                ("last_error_at", models.BigIntegerField(db_default=0, default=0)),
                ("erasures", models.IntegerField(db_default=0, default=0)),
                ("skipped", changes.utils.fields.UncheckedJSONField(db_default=[], default=list)),
                (
                    "id",
                    models.CharField(
                        max_length=60, primary_key=True, serialize=False, verbose_name="name"
                    ),
                ),
                ("kind", models.CharField(max_length=20)),
                ("destination", models.TextField(blank=True)),
                ("declaration", models.CharField(max_length=16)),
            ],
            options={
                "default_permissions": ("view", "change"),
            },
        ),
    ]
