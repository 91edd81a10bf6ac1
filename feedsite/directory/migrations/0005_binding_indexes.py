from django.db import migrations, models

import feedsite.directory.suffixes


class Migration(migrations.Migration):
    dependencies = [
        ("directory", "0004_placeholder"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="binding",
            index=models.Index(
                feedsite.directory.suffixes.ReversedEnd("trust_domain"), name="binding_suffix"
            ),
        ),
        migrations.AddIndex(
            model_name="binding",
            index=models.Index(
                condition=models.Q(("state", "pending")), fields=["id"], name="binding_pending"
            ),
        ),
        migrations.AddIndex(
            model_name="binding",
            index=models.Index(
                condition=models.Q(("state", "suspended")), fields=["id"], name="binding_suspended"
            ),
        ),
        migrations.AddIndex(
            model_name="binding",
            index=models.Index(
                condition=models.Q(("state", "revoked")), fields=["id"], name="binding_revoked"
            ),
        ),
    ]
