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


class Migration(migrations.Migration):
    dependencies = [("changes_webhooks", "0001_initial")]

    operations = [
        AddUnlessLeft("webhook", "identity", models.CharField(db_default="", max_length=32)),
        AddUnlessLeft("webhook", "sequence", models.BigIntegerField(db_default=0)),
        migrations.AlterField("webhook", "attempts", UncheckedJSONField(default=list)),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
