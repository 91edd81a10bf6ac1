from typing import Any

from django.db import migrations, models

import changes.utils.fields


def note_undescribed(apps: Any, editor: Any) -> None:
    """A record that could not be described used to be forgotten. A repair now holds it."""
    descriptions, rewrites = (
        apps.get_model("changes", name).objects.using(editor.connection.alias)
        for name in ("Description", "Rewrite")
    )
    for source in descriptions.filter(digest="").values_list("source", flat=True).distinct():
        rewrites.get_or_create(label=source.partition("#")[0])


def release_held(apps: Any, editor: Any) -> None:
    rows = apps.get_model("changes", "OutboxRow").objects.using(editor.connection.alias)
    rows.filter(ticket__lt=0).update(ticket=0)


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0006_commit_order"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves these behind.
        *(
            migrations.RunSQL(f"DROP TABLE IF EXISTS changes_{name}", migrations.RunSQL.noop)
            for name in ("fingerprint", "heldrecord")
        ),
        migrations.CreateModel(
            name="Fingerprint",
            fields=[
                ("capture", models.CharField(max_length=24, primary_key=True, serialize=False)),
                ("value", changes.utils.fields.UncheckedJSONField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="head",
            name="code",
            field=models.CharField(db_default="", max_length=16),
        ),
        migrations.AddField(
            model_name="head",
            name="yield_at",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AlterField(
            model_name="rewrite",
            name="label",
            field=models.CharField(max_length=200, primary_key=True, serialize=False),
        ),
        migrations.AddField(
            model_name="head",
            name="deploy",
            field=changes.utils.fields.UncheckedJSONField(null=True),
        ),
        migrations.AddField(
            model_name="head",
            name="dropped_at",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="head",
            name="retry_at",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="rewrite",
            name="compared",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="rewrite",
            name="reported_at",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AlterField(
            model_name="head",
            name="sources",
            field=changes.utils.fields.UncheckedJSONField(default=dict, null=True),
        ),
        migrations.AlterField(
            model_name="head",
            name="watermark",
            field=changes.utils.fields.UncheckedJSONField(null=True),
        ),
        migrations.CreateModel(
            name="HeldRecord",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("feed", models.CharField(max_length=40)),
                ("source", models.TextField(verbose_name="model")),
                ("row_id", models.TextField(verbose_name="key")),
                ("error", models.TextField()),
                ("since", models.BigIntegerField()),
                ("retry_at", models.BigIntegerField()),
                ("timeouts", models.SmallIntegerField()),
                ("given_up_through", models.BigIntegerField(null=True)),
            ],
            options={
                "default_permissions": ("view", "change"),
                "indexes": [models.Index(fields=["feed", "retry_at"], name="heldrecord_due")],
            },
        ),
        migrations.RunPython(note_undescribed, release_held),
    ]
