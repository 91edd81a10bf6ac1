from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0004_snapshots"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves this behind.
        migrations.RunSQL("DROP TABLE IF EXISTS changes_confirmation", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="Confirmation",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("at", models.DateTimeField(auto_now_add=True)),
                ("operator", models.CharField(max_length=150)),
                ("outcome", models.TextField(blank=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
