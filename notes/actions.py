"""Writes to one note or report. Bulk writes are in moderation.py and transfer/."""

import secrets
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from django.db import IntegrityError, connection, transaction
from django.utils import timezone

from changes.errors import Refusal, RetryLater
from changes.recovery import takebacks
from changes.utils.ids import new_id
from notes import accounts, content, erasure, finding, retries
from notes.models import LINKS, Account, Note, Report, Withdrawal
from notes.paths import absolute, note_path, report_path
from notes.utils import bulk
from notes.utils.coalescing import Coalescer

# How long a note waits for earlier ones to be stored.
TIMEOUT = 4
# The longest that notes gather while several are being posted, to share a commit.
COMMIT_DELAY = 0.005


class Draft(NamedTuple):
    author: Account
    # Makes the unsaved note. One with links looks them up, so it needs the note's transaction.
    build: Callable[[], Note]
    has_links: bool


def publish(account: Account, *, idempotency_key: str = "", **fields: Any) -> Note:
    columns = content.note_columns(**fields)

    def build(key: str) -> Note:
        uid = new_id("note")
        return Note(
            uid=uid,
            origin=absolute(note_path(uid)),
            # Random, since a hash would let anyone confirm a guess at withdrawn text.
            revision=secrets.token_hex(12),
            account=account,
            created_at=timezone.now(),
            idempotency_key=key,
            **{name: _linked(fields.get(name)) for name in LINKS},
            **columns,
        )

    def store(key: str) -> Note:
        # Within a transaction, the note must be stored by this thread.
        group = Coalescer(_store_notes) if connection.in_atomic_block else _publishers
        try:
            return group.run(Draft(account, partial(build, key), bool(columns["links"])), TIMEOUT)
        except TimeoutError:
            raise RetryLater("The database is busy. Try again shortly.", seconds=2) from None

    return retries.once(Note, account, idempotency_key, columns, store)


def _store_notes(drafts: list[Draft]) -> Sequence[Note | Exception]:
    authors = [draft.author for draft in drafts]
    try:
        if bulk.can_insert_alone() and not any(draft.has_links for draft in drafts):
            notes = [draft.build() for draft in drafts]
            if bulk.insert_alone(notes, *accounts.all_exist(authors)):
                return notes
        with transaction.atomic():
            accounts.confirm(*authors)
            return Note.objects.bulk_create([draft.build() for draft in drafts])
    except (IntegrityError, Refusal) as error:
        # One note's fault must not fail the others.
        return [_store_notes([draft])[0] for draft in drafts] if drafts[1:] else [error]


# Notes that arrive together share one commit.
_publishers = Coalescer[Draft, Note](_store_notes, COMMIT_DELAY)


def report(account: Account, note_id: str, *, idempotency_key: str = "", **fields: Any) -> Report:
    columns = content.report_columns(**fields)
    # Only a retry is compared with what was sent.
    sent: dict[str, object] = {**columns}
    if idempotency_key:
        sent["note"] = finding.find_note(note_id, Note.objects.only("pk"))

    @transaction.atomic
    def store(key: str) -> Report:
        accounts.confirm(account)
        note = _lock(note_id)
        finding.check_reportable(note)
        if columns["revision"] != note.revision:
            message = f"The note's revision is {note.revision!r}, not the one reported on."
            raise Refusal(message, code="revision_mismatch", status=409)
        if note.reports.filter(account=account).exists():
            message = "This account has already reported on this note."
            raise Refusal(message, code="already_reported", status=409)
        uid = new_id("rep")
        new = Report(
            uid=uid,
            origin=absolute(report_path(uid)),
            note=note,
            account=account,
            created_at=timezone.now(),
            idempotency_key=key,
            **columns,
        )
        # With `save`, this transaction would also describe the event, while it locks the note.
        return Report.objects.bulk_create([new])[0]

    return retries.once(Report, account, idempotency_key, sent, store)


@transaction.atomic
def withdraw(note_id: str, *, author: Account | None = None, operator: str = "") -> Withdrawal:
    note = _lock(note_id)
    if not operator and not (author and note.account and note.account.uid == author.uid):
        raise Refusal("Only its author can withdraw a note.", code="forbidden", status=403)
    if note.is_withdrawn:
        takebacks.confirm(erasure.WITHDRAWAL, note.uid)
        return note.withdrawal
    return store_withdrawals([note], operator, timezone.now())[0]


def store_withdrawals(notes: list[Note], operator: str, at: datetime) -> list[Withdrawal]:
    """The caller has locked the notes."""
    erasure.erase_notes(notes)
    withdrawals = (Withdrawal(note=note, withdrawn_at=at, operator=operator) for note in notes)
    return Withdrawal.objects.bulk_create(withdrawals)


def _lock(note_id: str) -> Note:
    """Unlocked, a report could commit just after a withdrawal had erased the others' text."""
    return finding.find_note(note_id, Note.objects.select_for_update(no_key=True))


def _linked(link: content.Link | None) -> Note | None:
    if not link:
        return None
    return Note.objects.filter(origin=link["origin"], revision=link["revision"]).first()
