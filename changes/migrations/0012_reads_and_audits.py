"""Stores what describe functions were seen to read, and each feed's audits."""

from typing import Any

from django.db import migrations, models

import changes.utils.fields


def forget_function_digests(apps: Any, editor: Any) -> None:
    """They are computed in another way now, which must not look like a change to every function."""
    heads = apps.get_model("changes", "Head").objects.using(editor.connection.alias)
    for feed, deploy in heads.filter(deploy__isnull=False).values_list("feed", "deploy"):
        heads.filter(feed=feed).update(deploy=deploy | {"functions": {}})


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0011_named_states"),
    ]

    operations = [
        # Numbering locks the head before other tables, and the other order could deadlock with it.
        migrations.AddField("head", "reads", changes.utils.fields.UncheckedJSONField(null=True)),
        # A dump of an earlier release that was loaded over this one leaves the table behind.
        migrations.RunSQL("DROP TABLE IF EXISTS changes_audit", migrations.RunSQL.noop),
        migrations.CreateModel(
            name="Audit",
            fields=[
                ("feed", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("is_requested", models.BooleanField(default=False)),
                ("progress", changes.utils.fields.UncheckedJSONField(null=True)),
                ("last", changes.utils.fields.UncheckedJSONField(null=True)),
                ("ended_at", models.BigIntegerField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="fingerprint",
            name="firing_since",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.RunPython(forget_function_digests, forget_function_digests),
    ]
