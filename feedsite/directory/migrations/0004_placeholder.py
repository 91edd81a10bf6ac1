import json
from typing import Any

from django.db import migrations, models

from feedsite.trust import placeholder


def generate(apps: Any, editor: Any) -> None:
    """Now, so that every backup has it, and serving a suspension needs no write."""
    rows = apps.get_model("directory", "Placeholder").objects.using(editor.connection.alias)
    rows.create(pk=1, key=json.dumps(placeholder.generate()))


class Migration(migrations.Migration):
    dependencies = [
        ("directory", "0003_keys_and_history"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves this behind.
        migrations.RunSQL("DROP TABLE IF EXISTS directory_placeholder", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="Placeholder",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.RunPython(generate, migrations.RunPython.noop),
    ]
