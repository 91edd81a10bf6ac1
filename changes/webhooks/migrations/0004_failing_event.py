"""Stores which event a webhook fails on."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("changes_webhooks", "0003_pending_resync"),
    ]

    operations = [
        migrations.AddField(
            model_name="webhook",
            name="failing_at",
            field=models.BigIntegerField(null=True),
        ),
    ]
