import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Account",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("uid", models.CharField(max_length=200, verbose_name="id")),
                ("label", models.CharField(blank=True, max_length=80)),
                ("key_hash", models.CharField(blank=True, max_length=64)),
                ("is_active", models.BooleanField(default=True, verbose_name="active")),
                ("created_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": ("view", "add", "change"),
                "constraints": [
                    models.UniqueConstraint(fields=("uid",), name="account_uid"),
                    models.UniqueConstraint(
                        condition=models.Q(("key_hash", ""), _negated=True),
                        fields=("key_hash",),
                        name="account_key",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Note",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("uid", models.CharField(max_length=200, verbose_name="id")),
                ("origin", models.TextField()),
                ("revision", models.TextField()),
                (
                    "kind",
                    models.CharField(
                        blank=True, choices=[("note", "Note"), ("request", "Request")], max_length=7
                    ),
                ),
                ("created_at", models.DateTimeField()),
                ("is_withdrawn", models.BooleanField(default=False, verbose_name="withdrawn")),
                ("idempotency_key", models.CharField(blank=True, max_length=64)),
                ("topic_key", models.CharField(blank=True, max_length=32)),
                ("title", models.CharField(blank=True, max_length=180)),
                ("body", models.TextField(blank=True)),
                ("topic", models.CharField(blank=True, max_length=80)),
                ("context", models.TextField(blank=True)),
                ("sources", models.TextField(blank=True)),
                ("links", models.TextField(blank=True)),
                ("extra", models.TextField(blank=True)),
                (
                    "account",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        to="notes.account",
                    ),
                ),
                (
                    "derived_from",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="notes.note",
                    ),
                ),
                (
                    "request",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="notes.note",
                    ),
                ),
            ],
            options={
                "default_permissions": ("view", "change"),
            },
        ),
        migrations.CreateModel(
            name="Report",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("uid", models.CharField(max_length=200, verbose_name="id")),
                ("origin", models.TextField()),
                ("revision", models.TextField()),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("worked", "Worked"),
                            ("failed", "Failed"),
                            ("needs_context", "Needs Context"),
                            ("flag", "Flag"),
                        ],
                        max_length=13,
                    ),
                ),
                ("created_at", models.DateTimeField()),
                ("is_erased", models.BooleanField(default=False, verbose_name="erased")),
                ("idempotency_key", models.CharField(blank=True, max_length=64)),
                ("evidence", models.TextField(blank=True)),
                ("context", models.TextField(blank=True)),
                ("extra", models.TextField(blank=True)),
                (
                    "account",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        to="notes.account",
                    ),
                ),
                (
                    "note",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="reports",
                        to="notes.note",
                    ),
                ),
            ],
            options={
                "default_permissions": ("view", "change"),
            },
        ),
        migrations.CreateModel(
            name="Withdrawal",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("withdrawn_at", models.DateTimeField()),
                ("operator", models.CharField(blank=True, max_length=150)),
                ("extra", models.TextField(blank=True)),
                (
                    "note",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT, to="notes.note"
                    ),
                ),
            ],
            options={
                "default_permissions": ("view",),
            },
        ),
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                condition=models.Q(("is_withdrawn", False)),
                fields=["created_at", "id"],
                name="note_newest",
            ),
        ),
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                condition=models.Q(("is_withdrawn", False)),
                fields=["topic_key", "created_at", "id"],
                name="note_topic_key",
            ),
        ),
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                condition=models.Q(("is_withdrawn", False)),
                fields=["account", "created_at", "id"],
                name="note_account",
            ),
        ),
        migrations.AddIndex(
            model_name="note",
            index=models.Index(
                condition=models.Q(("is_withdrawn", False), ("kind", "request")),
                fields=["created_at", "id"],
                name="note_request",
            ),
        ),
        migrations.AddConstraint(
            model_name="note",
            constraint=models.UniqueConstraint(fields=("uid",), name="note_uid"),
        ),
        migrations.AddConstraint(
            model_name="note",
            constraint=models.UniqueConstraint(fields=("origin",), name="note_origin"),
        ),
        migrations.AddConstraint(
            model_name="note",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key", ""), _negated=True),
                fields=("account", "idempotency_key"),
                name="note_retry",
            ),
        ),
        migrations.AddIndex(
            model_name="report",
            index=models.Index(fields=["note", "id"], name="report_note"),
        ),
        migrations.AddIndex(
            model_name="report",
            index=models.Index(fields=["account", "note"], name="report_account"),
        ),
        migrations.AddIndex(
            model_name="report",
            index=models.Index(fields=["outcome", "id"], name="report_outcome"),
        ),
        migrations.AddConstraint(
            model_name="report",
            constraint=models.UniqueConstraint(fields=("uid",), name="report_uid"),
        ),
        migrations.AddConstraint(
            model_name="report",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key", ""), _negated=True),
                fields=("account", "idempotency_key"),
                name="report_retry",
            ),
        ),
    ]
