from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("notes", "0004_moderation"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                condition=models.Q(("is_withdrawn", False)),
                fields=["account", "id"],
                name="note_author",
            ),
        ),
        migrations.AddIndex(
            model_name="report",
            index=models.Index(
                condition=models.Q(("is_erased", False)),
                fields=["account", "id"],
                name="report_author",
            ),
        ),
    ]
