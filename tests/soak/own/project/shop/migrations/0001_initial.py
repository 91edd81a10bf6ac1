from django.db import migrations, models


def record(name):
    fields = {
        "id": models.IntegerField(primary_key=True),
        "customer": models.IntegerField(),
        "text": models.TextField(),
        "hidden": models.BooleanField(db_default=False),
        "amount": models.IntegerField(db_default=0),
        "written": models.FloatField(db_default=0),
        "unread": models.IntegerField(db_default=0),
    }
    return migrations.CreateModel(name, list(fields.items()))


def counter(name):
    fields = {
        "id": models.IntegerField(primary_key=True),
        "step": models.IntegerField(db_default=0),
    }
    return migrations.CreateModel(name, list(fields.items()))


def partition(apps, editor):
    if editor.connection.vendor == "postgresql":
        editor.execute(
            """ALTER TABLE shop_entry RENAME TO plain;
            CREATE TABLE shop_entry (LIKE plain INCLUDING ALL) PARTITION BY RANGE (id);
            DROP TABLE plain"""
        )


class Migration(migrations.Migration):
    operations = [
        *map(record, ["Article", "Memo", "Entry", "Folder", "Item"]),
        migrations.CreateModel(
            "Sheet",
            [
                ("id", models.AutoField(primary_key=True)),
                ("folder", models.ForeignKey("Folder", models.CASCADE, related_name="sheets")),
                ("text", models.TextField()),
            ],
        ),
        *map(counter, ["Account", "Meter"]),
        migrations.RunPython(partition),
    ]
