"""What a restore must not give back to an operator: a password, a login, a status or a right."""

from typing import Any

from django.contrib.auth.hashers import UNUSABLE_PASSWORD_PREFIX, make_password
from django.contrib.auth.models import Group, User
from django.db import DEFAULT_DB_ALIAS
from django.db.models import Model, Q, QuerySet, TextField, Value, signals
from django.db.models.functions import Concat
from django.dispatch import receiver

from changes.recovery import takebacks
from changes.recovery.takebacks import Kind

PASSWORD = "password replaced"
# By the flag that was turned off.
FLAGS = {
    "is_active": ("operator disabled", "disabling"),
    "is_staff": ("staff status removed", "loss of staff status"),
    "is_superuser": ("superuser status removed", "loss of superuser status"),
}


def _replace_password(user: User, before: User | None) -> None:
    password = before.password if before else make_password(None)
    User.objects.filter(pk=user.pk).update(password=password)


def _turn_off(flag: str) -> Any:
    def repeat(user: User, before: User | None) -> None:
        setattr(user, flag, False)
        user.save(update_fields=[flag])

    return repeat


for flag, (name, noun) in FLAGS.items():
    on, off = Q(**{flag: True}), Q(**{flag: False})
    Kind(name, noun, User, "username", on, _turn_off(flag), taken=off, is_local=True)
Kind(
    PASSWORD,
    "change of the password",
    User,
    "username",
    exposed=Q(),
    taken=~Q(password__startswith=UNUSABLE_PASSWORD_PREFIX),
    field="password",
    repeat=_replace_password,
    is_local=True,
)


def _grant(name: str, through: type[Model], holder: str, given: str, caption: str) -> Kind:
    """A row of a many-to-many table, which gives a group or a permission to its holder."""
    # Users and groups go by id, which a rename keeps. `migrate` may give a permission a new id.
    what: list[Any] = ["group_id"] if given == "group" else PERMISSION
    return Kind(
        name,
        "removal",
        through,
        "key",
        exposed=Q(),
        # It leaves no row, so only its entry tells of it.
        taken=Q(pk__in=()),
        repeat=lambda row, before: row.delete(),
        is_local=True,
        key_expression=Concat(f"{holder}_id", Value(" "), *what, output_field=TextField()),
        caption=caption.format,
    )


PERMISSION = ["permission__content_type__app_label", Value("."), "permission__codename"]
PERMISSION_NAME = "{0.permission.content_type.app_label}.{0.permission.codename}"
GRANTS = {
    kind.model: kind
    for kind in [
        _grant(
            "operator left a group",
            User.groups.through,
            "user",
            "group",
            "{0.user} from the group {0.group}",
        ),
        _grant(
            "operator lost a permission",
            User.user_permissions.through,
            "user",
            "permission",
            PERMISSION_NAME + " from the operator {0.user}",
        ),
        _grant(
            "group lost a permission",
            Group.permissions.through,
            "group",
            "permission",
            PERMISSION_NAME + " from the group {0.group}",
        ),
    ]
}


def _side(model: Any) -> str:
    """The field of a many-to-many table that refers to this model or record."""
    return str(model._meta.concrete_model._meta.model_name)


def _keys(kind: Kind, **lookups: Any) -> QuerySet[Any]:
    return kind.records().filter(**lookups).values_list(kind.key, flat=True)


def _note_grants(
    sender: type[Model], instance: Model, action: str, model: Any, pk_set: Any, **kwargs: Any
) -> None:
    if kwargs["using"] != DEFAULT_DB_ALIAS:
        return
    kind = GRANTS[sender]
    others = {} if pk_set is None else {f"{_side(model)}__in": pk_set}
    keys = _keys(kind, **{_side(instance): instance.pk}, **others)
    if action in ("pre_remove", "pre_clear"):
        takebacks.note(kind.name, keys)
    elif action == "post_add":
        for key in keys:
            takebacks.reverse(kind.name, key)


for through in GRANTS:
    signals.m2m_changed.connect(_note_grants, through)


@receiver(signals.pre_delete, sender=Group)
@receiver(signals.pre_delete, sender=User)
def _note_deleted_grants(instance: Model, using: str, **kwargs: Any) -> None:
    """Django sends no signal for the many-to-many rows that go with it."""
    for through, kind in GRANTS.items():
        if using == DEFAULT_DB_ALIAS and hasattr(through, side := _side(instance)):
            takebacks.note(kind.name, _keys(kind, **{side: instance.pk}))


@receiver(signals.pre_save, sender=User)
def _read_stored(instance: User, using: str, **kwargs: Any) -> None:
    vars(instance._state)["stored"] = User.objects.using(using).filter(pk=instance.pk).first()


@receiver(signals.post_save, sender=User)
def _note_changes(instance: User, using: str, **kwargs: Any) -> None:
    old = vars(instance._state).pop("stored")
    if using != DEFAULT_DB_ALIAS:
        return
    new = User.objects.get(pk=instance.pk)
    is_renamed = old and old.username != new.username
    # A login may hash the same password anew, and then leaves `_password` empty.
    is_chosen = vars(instance).get("_password") or not new.has_usable_password()
    # Nothing follows an operator to a new name, so the old one must not let anybody in.
    if is_renamed or (old and old.password != new.password and is_chosen):
        takebacks.note(PASSWORD, [old.username])
    for flag, (kind, _) in FLAGS.items():
        if getattr(new, flag):
            takebacks.reverse(kind, new.username)
        elif old and getattr(old, flag):
            takebacks.note(kind, [new.username])


@receiver(signals.post_delete, sender=User)
def _note_deletion(instance: User, using: str, **kwargs: Any) -> None:
    if using == DEFAULT_DB_ALIAS:
        # The password too, since the name may be given to someone else.
        for kind in (FLAGS["is_active"][0], PASSWORD):
            takebacks.note(kind, [instance.username])
