from django.db import migrations, models

import changes.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Epoch",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "token",
                    models.CharField(default=changes.models.new_token, max_length=16, unique=True),
                ),
                ("started_at", models.DateTimeField()),
                ("started_by", models.CharField(max_length=150)),
                ("reason", models.TextField()),
                ("serves_test_events", models.BooleanField(default=False)),
            ],
            options={
                "permissions": (("rotate_epoch", "Can rotate the epoch"),),
                "get_latest_by": "id",
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="Head",
            fields=[
                ("feed", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("position", models.BigIntegerField(default=0)),
                ("pruned", models.BigIntegerField(default=0)),
                ("reserved", models.BigIntegerField(default=0)),
                ("baselined", models.BooleanField(default=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Rewrite",
            fields=[
                ("label", models.CharField(max_length=150, primary_key=True, serialize=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ScopeEntry",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "key",
                        "position",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("key", models.UUIDField()),
                ("position", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("uid", models.CharField(max_length=30, verbose_name="event id")),
                ("feed", models.CharField(max_length=40)),
                ("position", models.BigIntegerField(null=True)),
                ("type", models.CharField(max_length=100)),
                (
                    "audience",
                    models.CharField(
                        choices=[("public", "Public"), ("test", "Test"), ("private", "Private")],
                        max_length=7,
                    ),
                ),
                ("occurred_at", models.DateTimeField()),
                ("record_type", models.CharField(max_length=150)),
                ("record_id", models.TextField()),
                ("subject", models.TextField()),
                ("scope_keys", models.TextField()),
                ("payload", models.TextField()),
            ],
            options={
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(
                        condition=models.Q(("position__isnull", True)),
                        fields=["feed", "id"],
                        name="event_unnumbered",
                    ),
                    models.Index(fields=["record_id", "feed", "position"], name="event_record"),
                    models.Index(
                        condition=models.Q(("position__isnull", False)),
                        fields=["uid", "feed", "position"],
                        name="event_uid",
                    ),
                    models.Index(
                        condition=models.Q(("position__isnull", False)),
                        fields=["subject", "feed", "position"],
                        name="event_subject",
                    ),
                    models.Index(
                        condition=models.Q(("position__isnull", False)),
                        fields=["type", "audience", "feed", "position"],
                        name="event_kind",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("position__isnull", False)),
                        fields=("feed", "position"),
                        name="event_position",
                    )
                ],
            },
        ),
    ]
