"""Stores which event a webhook fails on."""

from importlib import import_module

from django.db import migrations, models

AddUnlessLeft = import_module(".0002_identity_and_sequence", __package__).AddUnlessLeft


class Migration(migrations.Migration):
    dependencies = [("changes_webhooks", "0003_pending_resync")]

    operations = [AddUnlessLeft("webhook", "failing_at", models.BigIntegerField(null=True))]
