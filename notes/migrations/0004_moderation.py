import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("notes", "0003_erasures_and_threads"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves this behind.
        migrations.RunSQL("DROP TABLE IF EXISTS notes_removal", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="Removal",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("operator", models.CharField(max_length=150)),
                ("started_at", models.DateTimeField()),
                ("is_done", models.BooleanField(default=False)),
                ("last_note", models.BigIntegerField()),
                ("last_report", models.BigIntegerField()),
                ("next_note", models.BigIntegerField(default=0)),
                ("withdrawn", models.IntegerField(default=0)),
                ("erased", models.IntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Flag",
            fields=[],
            options={
                "verbose_name": "flag",
                "verbose_name_plural": "open flags",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("notes.report",),
        ),
        migrations.AddField(
            model_name="report",
            name="dismissed_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="report",
            name="dismissed_by",
            field=models.CharField(max_length=150, null=True),
        ),
        migrations.AddIndex(
            model_name="report",
            index=models.Index(
                condition=models.Q(
                    ("dismissed_at__isnull", True), ("is_erased", False), ("outcome", "flag")
                ),
                fields=["outcome", "created_at", "id"],
                name="flag_queue",
            ),
        ),
        migrations.AddIndex(
            model_name="report",
            index=models.Index(
                condition=models.Q(
                    ("dismissed_at__isnull", True), ("is_erased", False), ("outcome", "flag")
                ),
                fields=["outcome", "note"],
                name="flag_note",
            ),
        ),
        migrations.AddField(
            model_name="removal",
            name="account",
            field=models.ForeignKey(
                db_constraint=False, on_delete=django.db.models.deletion.PROTECT, to="notes.account"
            ),
        ),
    ]
