from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0003_tags_and_takebacks"),
    ]

    operations = [
        # `pg_restore --clean` of an older dump leaves this behind.
        migrations.RunSQL("DROP TABLE IF EXISTS changes_snapshotentry", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="SnapshotEntry",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "key",
                        "place",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("key", models.UUIDField()),
                ("place", models.BigIntegerField()),
                ("feed", models.CharField(max_length=40)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="description",
            name="audience",
            field=models.CharField(db_default="", max_length=7),
        ),
        migrations.AddField(
            model_name="description",
            name="payload",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="description",
            name="place",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="head",
            name="extras_after",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="head",
            name="snapshot",
            field=models.SmallIntegerField(
                choices=[(0, "Off"), (1, "Filling"), (2, "Whole")], db_default=0
            ),
        ),
        migrations.AlterField(
            model_name="event",
            name="audience",
            field=models.CharField(
                choices=[
                    ("public", "Public"),
                    ("test", "Test"),
                    ("private", "Private"),
                    ("extra", "Extra"),
                ],
                max_length=7,
            ),
        ),
        migrations.AddIndex(
            model_name="description",
            index=models.Index(
                condition=models.Q(("place__isnull", False)),
                fields=["feed", "place"],
                name="snapshot_place",
            ),
        ),
    ]
