"""Stores each mirror's requested and last check, and gives the status page a model."""

import django.db.models.deletion
from django.db import migrations, models

import changes.utils.fields


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0015_failed_deliveries"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves it behind.
        migrations.RunSQL("DROP TABLE IF EXISTS changes_mirrorcheck", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="MirrorCheck",
            fields=[
                ("holder", models.CharField(blank=True, max_length=16)),
                ("held_at", models.BigIntegerField(default=0)),
                (
                    "subscription",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="changes.subscription",
                    ),
                ),
                ("requested_at", models.BigIntegerField(null=True)),
                ("wants_repair", models.BooleanField(default=False)),
                ("result", changes.utils.fields.UncheckedJSONField(null=True)),
                ("ended_at", models.BigIntegerField(default=0)),
                ("error", models.TextField(blank=True)),
                ("failed_at", models.BigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Status",
            fields=[],
            options={
                "verbose_name_plural": "status",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("changes.head",),
        ),
    ]
