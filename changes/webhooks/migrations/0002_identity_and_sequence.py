from typing import Any

from django.db import DEFAULT_DB_ALIAS, migrations, models

from changes.recovery import identity
from changes.utils.fields import UncheckedJSONField


class AddUnlessLeft(migrations.AddField):
    """`pg_restore --clean` of a dump from before webhooks leaves the table with its columns."""

    def database_forwards(self, app_label: str, editor: Any, *states: Any) -> None:
        database = editor.connection
        with database.cursor() as cursor:
            columns = database.introspection.get_table_description(cursor, "changes_webhook")
        if self.name not in {column.name for column in columns}:
            super().database_forwards(app_label, editor, *states)


def fill(apps: Any, editor: Any) -> None:
    alias = editor.connection.alias
    webhooks = apps.get_model("changes_webhooks", "Webhook").objects.using(alias)
    # An order to resync that is owed is sent with this.
    webhooks.filter(sequence=0).update(sequence=models.F("position") + 1)
    # Any other alias is a backup that is being opened, and may be another node's.
    if alias == DEFAULT_DB_ALIAS and (unknown := webhooks.filter(identity="")).exists():
        unknown.update(identity=identity.present())


def date_errors(apps: Any, editor: Any) -> None:
    """From the recent attempts, if the one that failed is still among them."""
    webhooks = apps.get_model("changes_webhooks", "Webhook").objects.using(editor.connection.alias)
    undated = webhooks.filter(last_error_at=0).exclude(last_error="")
    for id, error, attempts in list(undated.values_list("pk", "last_error", "attempts")):
        times = (at for at, _, outcome, _ in attempts if outcome == error)
        webhooks.filter(pk=id).update(last_error_at=next(times, 0))


class Migration(migrations.Migration):
    dependencies = [("changes_webhooks", "0001_initial")]

    operations = [
        AddUnlessLeft("webhook", "identity", models.CharField(db_default="", max_length=32)),
        AddUnlessLeft("webhook", "sequence", models.BigIntegerField(db_default=0)),
        AddUnlessLeft("webhook", "older_secrets", UncheckedJSONField(db_default=[], default=list)),
        AddUnlessLeft("webhook", "last_error_at", models.BigIntegerField(db_default=0, default=0)),
        *(
            AddUnlessLeft("webhook", name, field)
            for name, field in [
                ("started_at", models.BigIntegerField(db_default=0, default=0)),
                ("erasures", models.IntegerField(db_default=0, default=0)),
                ("skipped", UncheckedJSONField(db_default=[], default=list)),
                ("batch", models.IntegerField(db_default=0, default=0)),
                ("wants_snapshot", models.BooleanField(db_default=False, default=False)),
                ("begun", UncheckedJSONField(db_default=[], default=list)),
            ]
        ),
        migrations.AlterField("webhook", "attempts", UncheckedJSONField(default=list)),
        migrations.RunPython(fill, migrations.RunPython.noop),
        migrations.RunPython(date_errors, migrations.RunPython.noop),
    ]
