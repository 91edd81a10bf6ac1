from typing import Any

import django.db.models.functions.text
from django.db import migrations, models


def keep_no_samples(apps: Any, editor: Any) -> None:
    """PostgreSQL would keep topics in pg_stats, where a withdrawal cannot reach."""
    if editor.connection.vendor == "postgresql":
        editor.execute("ALTER INDEX note_topic_name ALTER COLUMN 1 SET STATISTICS 0")


class Migration(migrations.Migration):
    dependencies = [
        ("notes", "0005_posts_by_author"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                condition=models.Q(("derived_from__isnull", False)),
                fields=["derived_from", "account", "created_at", "id"],
                name="note_correction",
            ),
        ),
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                condition=models.Q(("derived_from__isnull", False), ("is_withdrawn", True)),
                fields=["derived_from", "created_at", "id"],
                name="note_derived_withdrawn",
            ),
        ),
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                django.db.models.functions.text.Lower(
                    django.db.models.functions.text.Trim("topic")
                ),
                condition=models.Q(("is_withdrawn", False), ("topic_key__gt", "")),
                name="note_topic_name",
            ),
        ),
        migrations.RunPython(keep_no_samples, migrations.RunPython.noop),
    ]
