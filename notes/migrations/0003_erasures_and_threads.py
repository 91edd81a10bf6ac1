import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("notes", "0002_no_statistics_on_text"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves this behind.
        migrations.RunSQL("DROP TABLE IF EXISTS notes_erasure", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="Erasure",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("erased_at", models.DateTimeField()),
                ("with_note", models.BooleanField(default=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                condition=models.Q(("is_withdrawn", False), ("derived_from__isnull", False)),
                fields=["derived_from", "created_at", "id"],
                name="note_linked_derived_from",
            ),
        ),
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                condition=models.Q(("is_withdrawn", False), ("request__isnull", False)),
                fields=["request", "created_at", "id"],
                name="note_linked_request",
            ),
        ),
        migrations.AddField(
            model_name="erasure",
            name="report",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                to="notes.report",
            ),
        ),
        migrations.AddConstraint(
            model_name="erasure",
            constraint=models.UniqueConstraint(fields=("report", "with_note"), name="erasure_once"),
        ),
    ]
