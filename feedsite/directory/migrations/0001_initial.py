import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("changes", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Lock",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Organization",
            fields=[
                ("id", models.CharField(max_length=30, primary_key=True, serialize=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("name", models.CharField(max_length=200)),
            ],
            options={
                "abstract": False,
                "default_permissions": ("view", "add", "change"),
            },
        ),
        migrations.CreateModel(
            name="SigningKey",
            fields=[
                (
                    "epoch",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        serialize=False,
                        to="changes.epoch",
                    ),
                ),
                ("private_pem", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Claim",
            fields=[
                ("id", models.CharField(max_length=30, primary_key=True, serialize=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("domain", models.CharField(db_index=True, max_length=255)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("verified", "Verified"),
                            ("lapsed", "Lapsed"),
                            ("revoked", "Revoked"),
                        ],
                        default="pending",
                        max_length=9,
                    ),
                ),
                ("txt_value", models.CharField(max_length=100, verbose_name="TXT value")),
                ("verified_by", models.CharField(blank=True, max_length=8)),
                ("verified_at", models.DateTimeField(null=True)),
                ("reason", models.TextField(blank=True, verbose_name="operator's reason")),
                (
                    "recheck_at",
                    models.DateTimeField(db_index=True, null=True, verbose_name="next recheck"),
                ),
                (
                    "absent_since",
                    models.DateTimeField(null=True, verbose_name="TXT record absent since"),
                ),
                (
                    "organization",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, to="directory.organization"
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": ("view", "add", "change"),
            },
        ),
        migrations.CreateModel(
            name="Binding",
            fields=[
                ("id", models.CharField(max_length=30, primary_key=True, serialize=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("trust_domain", models.CharField(db_index=True, max_length=255)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("active", "Active"),
                            ("suspended", "Suspended"),
                            ("revoked", "Revoked"),
                        ],
                        default="pending",
                        max_length=9,
                    ),
                ),
                ("is_test", models.BooleanField(default=False, verbose_name="test")),
                ("bundle", models.TextField()),
                ("bundle_sha256", models.CharField(max_length=43, verbose_name="bundle SHA-256")),
                ("sequence", models.CharField(default="0", max_length=20)),
                ("version", models.PositiveIntegerField(default=0)),
                ("turn", models.PositiveIntegerField(default=0)),
                ("verified_by", models.CharField(blank=True, max_length=8)),
                (
                    "organization",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, to="directory.organization"
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": ("view", "add", "change"),
            },
        ),
        migrations.CreateModel(
            name="Delegation",
            fields=[
                ("id", models.CharField(max_length=30, primary_key=True, serialize=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("domain", models.CharField(db_index=True, max_length=255)),
                (
                    "state",
                    models.CharField(
                        choices=[("active", "Active"), ("revoked", "Revoked")],
                        default="active",
                        max_length=9,
                    ),
                ),
                (
                    "claim",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="delegations",
                        to="directory.claim",
                    ),
                ),
                (
                    "organization",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, to="directory.organization"
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": ("view", "add", "change"),
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("state", "active")),
                        fields=("domain",),
                        name="one_active_delegation",
                    )
                ],
            },
        ),
        migrations.AddConstraint(
            model_name="claim",
            constraint=models.UniqueConstraint(
                condition=models.Q(("state", "verified")),
                fields=("domain",),
                name="one_verified_claim",
            ),
        ),
        migrations.AddConstraint(
            model_name="binding",
            constraint=models.UniqueConstraint(
                condition=models.Q(("state", "active")),
                fields=("trust_domain",),
                name="one_active_binding",
            ),
        ),
    ]
