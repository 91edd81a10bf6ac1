"""What a restore must not bring back to the board."""

from django.db.models import Q

from changes.recovery.takebacks import Kind
from notes import accounts, actions, erasure, moderation
from notes.models import Account, Note, Report


def _withdraw(note: Note, before: Note | None) -> None:
    if before:
        actions.store_withdrawals(
            [note], before.withdrawal.operator, before.withdrawal.withdrawn_at
        )
    else:
        actions.withdraw(note.uid, operator="restore")


def _replace_key(account: Account, before: Account | None) -> None:
    accounts.set_key_hash(account, before.key_hash if before else "")


Kind(
    erasure.WITHDRAWAL,
    "withdrawal",
    Note,
    "uid",
    exposed=Q(is_withdrawn=False),
    taken=Q(is_withdrawn=True),
    repeat=_withdraw,
)
Kind(
    erasure.ERASURE,
    "erasure",
    Report,
    "uid",
    exposed=Q(is_erased=False),
    taken=Q(is_erased=True, note__is_withdrawn=False),
    repeat=lambda report, before: moderation.erase([report.pk]),
)
Kind(
    accounts.LABEL_ERASURE,
    "erasure of the label",
    Account,
    "uid",
    exposed=~Q(label=""),
    taken=Q(label=""),
    repeat=lambda account, before: accounts.erase_label(account),
    is_local=True,
)
Kind(
    accounts.DISABLING,
    "disabling",
    Account,
    "uid",
    exposed=Q(is_active=True),
    taken=Q(is_active=False),
    repeat=lambda account, before: accounts.set_active(account, False),
)
Kind(
    accounts.KEY_CHANGE,
    "change of the key",
    Account,
    "uid",
    exposed=~Q(key_hash=""),
    taken=~Q(key_hash=""),
    field="key_hash",
    repeat=_replace_key,
    is_local=True,
)
