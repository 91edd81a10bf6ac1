from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [
        migrations.AddField(name, "withdrawn", models.FloatField(db_default=0))
        for name in ("Article", "Memo", "Entry", "Folder", "Item")
    ]
