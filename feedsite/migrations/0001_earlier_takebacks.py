import hashlib
from itertools import islice
from typing import Any

from django.db import migrations
from django.db.models import Q


def note_earlier_takebacks(apps: Any, editor: Any) -> None:
    """So that they outlive the restore of a dump that is older still."""

    def rows(label: str) -> Any:
        return apps.get_model(label).objects.using(editor.connection.alias)

    # Only the admin's log tells an erased label from one that was never given.
    log = rows("admin.LogEntry").filter(content_type__model="account", change_message="Erase label")
    unnamed = Q(label="", pk__in=list(log.values_list("object_id", flat=True)))
    revoked = Q(state="revoked")
    kinds = [
        ("note withdrawn", "notes.Note", "uid", Q(is_withdrawn=True)),
        ("report erased", "notes.Report", "uid", Q(is_erased=True, note__is_withdrawn=False)),
        ("label erased", "notes.Account", "uid", unnamed),
        ("account disabled", "notes.Account", "uid", Q(is_active=False)),
        ("claim revoked", "directory.Claim", "id", revoked),
        ("delegation revoked", "directory.Delegation", "id", revoked),
        ("binding revoked", "directory.Binding", "id", revoked),
        ("claim lapsed", "directory.Claim", "id", Q(state="lapsed")),
        ("binding suspended", "directory.Binding", "id", Q(state="suspended")),
        ("operator disabled", "auth.User", "username", Q(is_active=False)),
    ]
    takebacks = rows("changes.TakeBack")
    for kind, model, key, taken in kinds:
        ids = rows(model).filter(taken).values_list(key, flat=True).iterator(1000)
        while chunk := list(islice(ids, 1000)):
            new = [takebacks.model(token=token(kind, id), kind=kind, record=id) for id in chunk]
            takebacks.bulk_create(new, ignore_conflicts=True)


def token(kind: str, id: str) -> str:
    """The same in every copy of the database that this migration meets."""
    return hashlib.blake2b(f"{kind} {id}".encode(), digest_size=8).hexdigest()


class Migration(migrations.Migration):
    dependencies = [
        ("admin", "0003_logentry_add_action_flag_choices"),
        ("auth", "0012_alter_user_first_name_max_length"),
        ("contenttypes", "0002_remove_content_type_name"),
        ("changes", "0003_tags_and_takebacks"),
        ("directory", "0001_initial"),
        ("notes", "0001_initial"),
    ]

    operations = [migrations.RunPython(note_earlier_takebacks, migrations.RunPython.noop)]
