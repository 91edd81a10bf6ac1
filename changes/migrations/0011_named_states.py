"""Gives columns of their own to the states that were spelt in a digest, a tombstone or a ticket."""

from typing import Any

from django.db import migrations, models

import changes.utils.fields

DIGESTS = {"": 1, "lost": 2, "unannounced": 3, "forgotten": 4, "restored": 5}
STATE_OF_DIGEST = " ".join(f"WHEN '{digest}' THEN {state}" for digest, state in DIGESTS.items())
DIGEST_OF_STATE = " ".join(f"WHEN {state} THEN '{digest}'" for digest, state in DIGESTS.items())
NAME_STATES: list[Any] = [
    f"""UPDATE changes_description SET state = CASE digest {STATE_OF_DIGEST} END, digest = ''
    WHERE digest IN ('{"', '".join(DIGESTS)}')""",
    """UPDATE changes_description SET
        tombstone_state = CASE tombstone WHEN 'failed' THEN 1 ELSE 2 END,
        tombstone = substr(tombstone, 7)
    WHERE substr(tombstone, 1, 6) IN ('failed', 'erased')""",
    "UPDATE changes_heldrecord SET cause = 1 WHERE timeouts > 0",
]
SPELL_STATES: list[Any] = [
    f"UPDATE changes_description SET digest = CASE state {DIGEST_OF_STATE} END WHERE state != 0",
    """UPDATE changes_description
    SET tombstone = CASE tombstone_state WHEN 1 THEN 'failed' ELSE 'erased' END || tombstone
    WHERE tombstone_state != 0""",
    """UPDATE changes_description SET event_copy = (
        SELECT payload FROM changes_event WHERE feed = changes_description.feed AND position = place
    ) WHERE place IS NOT NULL AND event_copy = ''""",
    "UPDATE changes_outbox SET operation = 'compare' WHERE operation = 'giveup'",
]


def add_column(model: str, name: str, field: Any, definition: str) -> migrations.RunSQL:
    """On SQLite, Django would copy the whole table to add a column with a default."""
    table = "changes_outbox" if model == "outboxrow" else f"changes_{model}"
    return migrations.RunSQL(
        f"ALTER TABLE {table} ADD COLUMN {name} {definition}",
        f"ALTER TABLE {table} DROP COLUMN {name}",
        state_operations=[migrations.AddField(model, name, field)],
    )


def drop_functions(apps: Any, editor: Any) -> None:
    """One has other columns in each release. `migrate` creates them anew when it ends."""
    if editor.connection.vendor == "postgresql":
        with editor.connection.cursor() as cursor:
            cursor.execute(
                "SELECT oid::regprocedure::text FROM pg_proc WHERE pg_function_is_visible(oid)"
                " AND proname ~ '^changes_(next_writes|append_[0-9a-f]{16})$'"
            )
            for (function,) in cursor.fetchall():
                cursor.execute(f"DROP FUNCTION {function}")


def skip_the_log(apps: Any, editor: Any) -> None:
    """A claim ends with a crash anyway, so taking one need not wait for the disk."""
    if editor.connection.vendor == "postgresql":
        editor.execute("ALTER TABLE changes_claim SET UNLOGGED")


def mark_forms(apps: Any, editor: Any) -> None:
    """As `form_of` now begins them. An older upkeep then leaves the new triggers alone."""
    heads = apps.get_model("changes", "Head").objects.using(editor.connection.alias)
    for feed, sources in heads.filter(sources__isnull=False).values_list("feed", "sources"):
        marked = {name: form and f"4:{form.partition(':')[2]}" for name, form in sources.items()}
        heads.filter(feed=feed).update(sources=marked)


class Migration(migrations.Migration):
    dependencies = [("changes", "0010_smaller_indexes")]

    operations = [
        # Numbering locks the head before other tables, and the other order could deadlock with it.
        add_column(
            "head", "revision", models.BigIntegerField(db_default=0), "bigint DEFAULT 0 NOT NULL"
        ),
        migrations.AddField(
            "head", "slow_seconds", changes.utils.fields.UncheckedJSONField(null=True)
        ),
        migrations.RunPython(mark_forms, migrations.RunPython.noop),
        migrations.RunPython(drop_functions, drop_functions),
        # `pg_restore --clean` of an older dump leaves it behind.
        migrations.RunSQL("DROP TABLE IF EXISTS changes_claim", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="Claim",
            fields=[
                ("holder", models.CharField(blank=True, max_length=16)),
                ("held_at", models.BigIntegerField(default=0)),
                ("name", models.TextField(primary_key=True, serialize=False)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.RunPython(skip_the_log, migrations.RunPython.noop),
        migrations.RemoveField("rewrite", "reported_at"),
        migrations.RenameField("description", "deletion", "tombstone"),
        # Earlier code would serve an empty payload as a hidden record. Under this name it fails.
        migrations.RenameField("description", "payload", "event_copy"),
        add_column(
            "description",
            "state",
            models.SmallIntegerField(
                choices=[
                    (0, "Described"),
                    (1, "Failed"),
                    (2, "Lost"),
                    (3, "Unannounced"),
                    (4, "Forgotten"),
                    (5, "Restored"),
                ],
                db_default=0,
            ),
            "smallint DEFAULT 0 NOT NULL",
        ),
        add_column(
            "description",
            "tombstone_state",
            models.SmallIntegerField(
                choices=[(0, "Known"), (1, "Failed"), (2, "Erased")], db_default=0
            ),
            "smallint DEFAULT 0 NOT NULL",
        ),
        migrations.AddField(
            "heldrecord",
            "cause",
            models.SmallIntegerField(
                choices=[(0, "Raised"), (1, "Slow"), (2, "Not Tried"), (3, "Not Quick")], default=0
            ),
            preserve_default=False,
        ),
        migrations.AddField("heldrecord", "raised_at", models.BigIntegerField(null=True)),
        migrations.AddIndex(
            "heldrecord", models.Index(fields=["feed", "cause", "since"], name="heldrecord_cause")
        ),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    "subscription", "owed", models.TextField(blank=True, db_column="owed")
                ),
                migrations.RenameField("subscription", "owed", "pending_resync"),
            ]
        ),
        migrations.RunSQL(NAME_STATES, SPELL_STATES),
        # Last, since writers wait from here until the commit.
        add_column(
            "outboxrow",
            "held_by",
            models.BigIntegerField(db_default=0),
            "bigint DEFAULT 0 NOT NULL",
        ),
        migrations.RemoveIndex("outboxrow", "outbox_feed"),
        migrations.AddIndex(
            "outboxrow",
            models.Index(fields=["feed", "held_by", "ticket", "id"], name="outbox_feed"),
        ),
        migrations.RunSQL(
            "UPDATE changes_outbox SET held_by = -ticket, ticket = 0 WHERE ticket < 0",
            "UPDATE changes_outbox SET ticket = -held_by WHERE held_by != 0",
        ),
    ]
