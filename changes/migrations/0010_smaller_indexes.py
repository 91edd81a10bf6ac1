"""Each index is built beside the one that it replaces, so PostgreSQL serves readers meanwhile."""

from django.db import migrations, models

NAMES = ["event_subject", "event_uid", "event_kind"]


class Migration(migrations.Migration):
    dependencies = [("changes", "0009_subscriptions")]

    operations = [
        migrations.AddIndex(
            "event",
            models.Index(
                fields=["subject", "feed", "position"],
                # An event that format 1 left unnumbered may have a subject too long for an index.
                condition=models.Q(position__isnull=False) & ~models.Q(subject=""),
                name="new_event_subject",
            ),
        ),
        migrations.AddIndex(
            "event",
            models.Index(
                models.Func("uid", template="substr(%(expressions)s, 1, 13)"), name="new_event_uid"
            ),
        ),
        migrations.AddIndex(
            "event",
            models.Index(
                "type",
                "audience",
                "feed",
                models.Func("position", template="(%(expressions)s >> 20)"),
                name="new_event_kind",
            ),
        ),
        *(migrations.RemoveIndex("event", name) for name in NAMES),
        *(migrations.RenameIndex("event", name, old_name=f"new_{name}") for name in NAMES),
    ]
