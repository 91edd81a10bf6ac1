"""Changes values and leaves the models as they are, so the soak can apply it again and again."""

import random

from django.db import migrations


def recount(apps, editor):
    table = random.choice(["shop_article", "shop_memo", "shop_entry", "shop_folder"])
    editor.execute(f"ALTER TABLE {table} ADD COLUMN extra integer")
    editor.execute(f"UPDATE {table} SET amount = amount + 1 WHERE customer = 0")
    if editor.connection.vendor == "postgresql":
        editor.execute("SET CONSTRAINTS ALL IMMEDIATE")
    editor.execute(f"ALTER TABLE {table} DROP COLUMN extra")


class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [migrations.RunPython(recount)]
