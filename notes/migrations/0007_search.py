from typing import Any

from django.db import migrations, models

# With no statistics, which would keep samples of withdrawn notes. Each search makes many small
# queries, which must neither start parallel workers nor read a long pending list.
ENTRIES = """
    DROP TABLE IF EXISTS notes_searchentry;
    CREATE TABLE notes_searchentry (note_id bigint PRIMARY KEY, lexemes tsvector NOT NULL)
        WITH (parallel_workers = 0);
    ALTER TABLE notes_searchentry ALTER COLUMN lexemes SET STATISTICS 0;
    CREATE INDEX searchentry_lexemes ON notes_searchentry USING gin (lexemes)
        WITH (gin_pending_list_limit = 64)
"""


def create_entries(apps: Any, editor: Any) -> None:
    """On SQLite, the indexer makes its own tables."""
    if editor.connection.vendor == "postgresql":
        editor.execute(ENTRIES)


class Migration(migrations.Migration):
    dependencies = [
        ("notes", "0006_corrections_and_topics"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves these behind.
        migrations.RunSQL("DROP TABLE IF EXISTS notes_searchblock", migrations.RunSQL.noop),
        migrations.RunSQL("DROP TABLE IF EXISTS notes_searchindex", migrations.RunSQL.noop),
        migrations.RunPython(create_entries, migrations.RunPython.noop),
        migrations.CreateModel(
            name="SearchBlock",
            fields=[
                ("number", models.BigIntegerField(primary_key=True, serialize=False)),
                ("oldest_at", models.DateTimeField(null=True)),
                ("newest_at", models.DateTimeField(null=True)),
                ("next_key", models.BigIntegerField(null=True)),
                ("last_key", models.BigIntegerField(null=True)),
                ("waiting", models.IntegerField(default=0)),
                ("needs_purge", models.BooleanField(default=False)),
                ("purged_at", models.DateTimeField(null=True)),
                ("generation", models.IntegerField(default=0)),
                ("is_rebuilding", models.BooleanField(default=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="SearchIndex",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("cursor", models.TextField(blank=True)),
                ("version", models.UUIDField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
