from django.db import migrations, models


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
    ]
