from typing import Any

from django.db import migrations

TEXT = {
    "Note": ("title", "body", "topic", "context", "sources", "links", "extra"),
    "Report": ("evidence", "context", "extra"),
    "Withdrawal": ("extra",),
    "Account": ("label",),
}


def drop_statistics(apps: Any, editor: Any) -> None:
    """PostgreSQL keeps samples of each column in pg_stats, where a withdrawal cannot reach."""
    if editor.connection.vendor != "postgresql":
        return
    for name, fields in TEXT.items():
        meta = apps.get_model("notes", name)._meta
        for field in map(meta.get_field, fields):
            column = f'ALTER COLUMN "{field.column}"'
            # Setting the type that it has rewrites nothing, and drops the samples taken so far.
            same_type = f"{column} TYPE {field.db_type(editor.connection)}"
            editor.execute(f"ALTER TABLE {meta.db_table} {column} SET STATISTICS 0, {same_type}")


class Migration(migrations.Migration):
    dependencies = [("notes", "0001_initial")]

    operations = [migrations.RunPython(drop_statistics, migrations.RunPython.noop)]
