"""Accounts and their publishing keys."""

from collections.abc import Iterable
from typing import Any

from django.db import DEFAULT_DB_ALIAS, transaction
from django.utils import timezone

from changes.recovery import takebacks
from changes.utils import sql
from changes.utils.ids import new_id
from notes import erasure
from notes.models import Account
from notes.utils import keys
from notes.utils.coalescing import Coalescer
from notes.utils.keys import digest, unauthorized

DISABLING, KEY_CHANGE, LABEL_ERASURE = "account disabled", "key replaced", "label erased"


def register(label: str = "") -> tuple[Account, str]:
    key = keys.new("key")
    account = Account.objects.create(
        uid=new_id("act"), label=label, key_hash=digest(key), created_at=timezone.now()
    )
    return account, key


def _holders(hashes: list[str]) -> list[list[Any] | None]:
    # Building this query through the ORM took an eighth of a write's time.
    query = (
        "SELECT key_hash, id, uid, label, is_active FROM notes_account"
        f" WHERE key_hash IN ({', '.join(['%s'] * len(hashes))}) AND NOT (key_hash = '')"
    )
    found = {key_hash: rest for key_hash, *rest in sql.run(query, hashes)}
    return [found.get(key_hash) for key_hash in hashes]


# Requests that arrive together share one query, which starts after they have arrived.
_lookups = Coalescer[str, list[Any] | None](_holders)


def authenticate(key: str) -> Account:
    if not (holder := _lookups.run(digest(key))):
        raise unauthorized("This publishing key is not known here.")
    pk, uid, label, is_active = holder
    if not is_active:
        raise unauthorized("An operator has disabled this account.")
    return Account.from_db(DEFAULT_DB_ALIAS, ["id", "uid", "label"], [pk, uid, label])


def confirm(*accounts: Account) -> None:
    """In a write's transaction: a restore may have replaced an account since it was read."""
    condition, params = all_exist(accounts)
    if not sql.run(f"SELECT 1 WHERE {condition}", params):
        raise unauthorized("This account no longer exists.")


def all_exist(accounts: Iterable[Account]) -> tuple[str, list[Any]]:
    """The SQL condition that `confirm` checks, and its parameters."""
    wanted = {(account.pk, account.uid) for account in accounts}
    any_of = " OR ".join(["id = %s AND uid = %s"] * len(wanted))
    condition = f"(SELECT count(*) FROM notes_account WHERE {any_of}) = {len(wanted)}"
    return condition, [value for pair in wanted for value in pair]


@transaction.atomic
def replace_key(account: Account, present: str | None = None) -> str:
    """Of two clients that give the same `present` key, only one gets a new one."""
    if present is not None:
        holder = Account.objects.filter(pk=account.pk, key_hash=digest(present), is_active=True)
        if not holder.select_for_update(no_key=True).exists():
            raise unauthorized("This publishing key has just been replaced.")
    set_key_hash(account, digest(key := keys.new("key")))
    takebacks.note(KEY_CHANGE, [account.uid])
    return key


def set_key_hash(account: Account, key_hash: str) -> None:
    """With an empty one, no key works."""
    Account.objects.filter(pk=account.pk).update(key_hash=key_hash)


@transaction.atomic
def set_active(account: Account, active: bool) -> None:
    Account.objects.filter(pk=account.pk).update(is_active=active)
    if active:
        takebacks.reverse(DISABLING, account.uid)
    else:
        takebacks.note(DISABLING, [account.uid])


@transaction.atomic
def erase_label(account: Account) -> None:
    Account.objects.filter(pk=account.pk).update(label="")
    takebacks.note(LABEL_ERASURE, [account.uid])
    erasure.flush_log_on_commit()
