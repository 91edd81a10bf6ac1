"""What a restore must not give back to an operator: a password, a login or a status."""

from typing import Any

from django.contrib.auth.hashers import UNUSABLE_PASSWORD_PREFIX, make_password
from django.contrib.auth.models import User
from django.db import DEFAULT_DB_ALIAS
from django.db.models import Q, signals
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
