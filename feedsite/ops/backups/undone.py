"""What was taken back after a backup was made, and would return with it."""

from collections.abc import Iterator

from django.contrib.auth.models import User
from django.db.models import Model, Q

from changes.utils.chunks import CHUNK, chunks
from feedsite.directory.models import Binding, Claim, Delegation
from notes.models import Account, Note, Report

REVOKED, ACTIVE = Q(state="revoked"), Q(state="active")

# What happened, to which model and id, and how the record looks now and in the backup.
STEPS: list[tuple[str, type[Model], str, Q, Q]] = [
    ("withdrawal", Note, "uid", Q(is_withdrawn=True), Q(is_withdrawn=False)),
    ("erasure", Report, "uid", Q(is_erased=True, note__is_withdrawn=False), Q(is_erased=False)),
    ("erasure of the label", Account, "uid", Q(label=""), ~Q(label="")),
    ("disabling", Account, "uid", Q(is_active=False), Q(is_active=True)),
    *[("revocation", model, "id", REVOKED, ~REVOKED) for model in (Claim, Delegation, Binding)],
    ("lapse", Claim, "id", Q(state="lapsed"), Q(state="verified")),
    ("suspension", Binding, "id", Q(state="suspended"), ACTIVE),
    ("disabling", User, "username", Q(is_active=False), Q(is_active=True)),
]
# What may have been replaced because it leaked: in which model, id and field.
REPLACED: list[tuple[str, type[Model], str, str]] = [
    ("key", Account, "uid", "key_hash"),
    ("bundle", Binding, "id", "bundle_sha256"),
    ("password", User, "username", "password"),
]


def undone_by(backup: str) -> Iterator[str]:
    for what, model, key, now, then in STEPS:
        records = model._default_manager.values_list(key, flat=True)
        for ids in chunks(records.filter(now).iterator(CHUNK)):
            for id in records.using(backup).filter(then, **{f"{key}__in": ids}):
                yield f"{what} of {id}"

    for what, model, key, field in REPLACED:
        values = model._default_manager.values_list(key, field)
        for chunk in chunks(values.using(backup).iterator(CHUNK)):
            old = dict(chunk)
            for id, value in values.filter(**{f"{key}__in": old}):
                if value != old[id]:
                    yield f"change of the {what} of {id}"
