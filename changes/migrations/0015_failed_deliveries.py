"""Stores failed deliveries, the state of copies in models, and which states are in use."""

import django.db.models.deletion
from django.db import migrations, models

import changes.utils.fields


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0014_contexts"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves these behind.
        *(
            migrations.RunSQL(f"DROP TABLE IF EXISTS changes_{name}", migrations.RunSQL.noop)
            for name in ("modelcopy", "stagedpage", "stateuse", "faileddelivery")
        ),
        migrations.CreateModel(
            name="ModelCopy",
            fields=[
                ("label", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("checkpoint", models.TextField()),
                ("sample", changes.utils.fields.UncheckedJSONField(default=list)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="StagedPage",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("label", models.CharField(max_length=200)),
                ("records", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="StateUse",
            fields=[
                ("token", models.CharField(max_length=16, primary_key=True, serialize=False)),
                ("seen_at", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="subscription",
            name="failing_at",
            field=models.BigIntegerField(null=True),
        ),
        migrations.CreateModel(
            name="FailedDelivery",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("feed", models.CharField(max_length=40)),
                ("record_type", models.CharField(max_length=150)),
                ("record_id", models.TextField()),
                ("source", models.TextField()),
                ("event_uid", models.CharField(max_length=40)),
                ("event", models.TextField()),
                ("error", models.TextField()),
                ("failures", models.IntegerField()),
                ("since", models.BigIntegerField()),
                ("retry_at", models.BigIntegerField(null=True)),
                (
                    "subscription",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="changes.subscription",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "failed deliveries",
                "default_permissions": ("view", "change"),
                "indexes": [
                    models.Index(fields=["subscription", "record_id"], name="failed_record"),
                    models.Index(fields=["retry_at"], name="failed_due"),
                ],
            },
        ),
    ]
