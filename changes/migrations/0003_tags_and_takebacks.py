from django.db import migrations, models

import changes.models


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0002_outbox"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves this behind.
        migrations.RunSQL("DROP TABLE IF EXISTS changes_takeback", migrations.RunSQL.noop),
        # On SQLite, Django would copy the whole table to add this column.
        migrations.RunSQL(
            "ALTER TABLE changes_event ADD COLUMN tag bigint DEFAULT 0 NOT NULL",
            "ALTER TABLE changes_event DROP COLUMN tag",
            state_operations=[
                migrations.AddField(
                    model_name="event",
                    name="tag",
                    field=models.BigIntegerField(db_default=0),
                ),
            ],
        ),
        migrations.AddField(
            model_name="head",
            name="pruned_tag",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="head",
            name="tag",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.CreateModel(
            name="TakeBack",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "token",
                    models.CharField(default=changes.models.new_token, max_length=16, unique=True),
                ),
                ("kind", models.CharField(max_length=60)),
                ("record", models.TextField()),
                ("reverses", models.CharField(blank=True, max_length=16)),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["kind", "record"], name="takeback_record")],
            },
        ),
    ]
