"""What a restore must not give back to an operator: a password, a login or a status."""

from typing import Any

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
    if before:
        user.password = before.password
    else:
        user.set_unusable_password()
    user.save(update_fields=["password"])
    takebacks.note(PASSWORD, [user.username])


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
    field="password",
    repeat=_replace_password,
    is_local=True,
)


@receiver(signals.pre_save, sender=User)
def _compare(instance: User, using: str, update_fields: Any = None, **kwargs: Any) -> None:
    stored = User.objects.filter(pk=instance.pk).first() if using == DEFAULT_DB_ALIAS else None
    changes = vars(instance._state)["takebacks"] = []
    if not stored:
        return
    saved = {name for name in ("password", *FLAGS) if not update_fields or name in update_fields}
    changed = {name for name in saved if getattr(stored, name) != getattr(instance, name)}
    # A login may hash the same password anew, and then leaves `_password` empty.
    if "password" in changed and (
        vars(instance).get("_password") or not instance.has_usable_password()
    ):
        changes.append((PASSWORD, stored.username, False))
    for flag in changed & FLAGS.keys():
        changes.append((FLAGS[flag][0], stored.username, getattr(instance, flag)))


@receiver(signals.post_save, sender=User)
def _note(instance: User, **kwargs: Any) -> None:
    for kind, username, is_reversal in vars(instance._state).pop("takebacks", ()):
        takebacks.note(kind, [username], is_reversal=is_reversal)


@receiver(signals.post_delete, sender=User)
def _note_deletion(instance: User, using: str, **kwargs: Any) -> None:
    if using == DEFAULT_DB_ALIAS:
        takebacks.note(FLAGS["is_active"][0], [instance.username])
