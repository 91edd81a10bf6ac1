"""Keeps a deleted operator's History entries.

Django's entries need a user, and are deleted with theirs. So they pass to a placeholder: a user
who cannot log in, and whose name says whom they stand for.
"""

from typing import Any

from django.contrib.admin.models import LogEntry
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.db.models import Q, signals
from django.dispatch import receiver

# No form accepts a name with a space, so no operator has one like this.
SUFFIX = " (deleted)"
PLACEHOLDER = Q(username__endswith=SUFFIX, is_active=False)
NAME_LENGTH = 150


@receiver(signals.pre_delete, sender=User)
def _keep_entries(instance: User, using: str, **kwargs: Any) -> None:
    entries = LogEntry.objects.using(using).filter(user=instance)
    if instance.username.endswith(SUFFIX) or not entries.exists():
        return
    placeholder, _ = User.objects.using(using).get_or_create(
        username=instance.username[: NAME_LENGTH - len(SUFFIX)] + SUFFIX,
        defaults={"is_active": False, "password": make_password(None)},
    )
    # Django deletes the entries after this signal, by their user, and so finds none.
    entries.update(user=placeholder)
