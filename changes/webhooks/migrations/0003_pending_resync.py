from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("changes_webhooks", "0002_identity_and_sequence")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    "webhook", "owed", models.TextField(blank=True, db_column="owed")
                ),
                migrations.RenameField("webhook", "owed", "pending_resync"),
            ]
        ),
    ]
