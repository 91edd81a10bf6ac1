"""Accounts and their publishing keys."""

import hashlib
import secrets

from django.db import connection
from django.utils import timezone

from changes.errors import Refusal
from changes.utils.ids import new_id
from notes import erasure
from notes.models import Account


def register(label: str = "") -> tuple[Account, str]:
    key = _new_key()
    account = Account.objects.create(
        uid=new_id("act"), label=label, key_hash=digest(key), created_at=timezone.now()
    )
    return account, key


def authenticate(key: str) -> Account:
    # Building this query through the ORM took an eighth of a write's time.
    query = (
        "SELECT id, uid, label, is_active FROM notes_account"
        " WHERE key_hash = %s AND NOT (key_hash = '')"
    )
    account = next(iter(Account.objects.raw(query, [digest(key)])), None)
    if account is None:
        raise unauthorized("This publishing key is not known here.")
    if not account.is_active:
        raise unauthorized("An operator has disabled this account.")
    return account


def confirm(account: Account) -> None:
    """In a write's transaction: a restore may have replaced the account since it was read."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT uid FROM notes_account WHERE id = %s", [account.pk])
        if cursor.fetchone() != (account.uid,):
            raise unauthorized("This account no longer exists.")


def replace_key(account: Account) -> str:
    key = _new_key()
    Account.objects.filter(pk=account.pk).update(key_hash=digest(key))
    return key


def set_active(account: Account, active: bool) -> None:
    Account.objects.filter(pk=account.pk).update(is_active=active)


def erase_label(account: Account) -> None:
    Account.objects.filter(pk=account.pk).update(label="")
    erasure.flush_log_on_commit()


def unauthorized(message: str) -> Refusal:
    return Refusal(message, code="unauthorized", status=401)


def digest(secret: str) -> str:
    # A key holds 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def _new_key() -> str:
    return f"key_{secrets.token_urlsafe(32)}"
