"""Stores one chunk of an import, skipping what is already here."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone

from changes.models import TakeBack
from changes.recovery import takebacks
from changes.utils.among import among
from notes import accounts, content, erasure, moderation
from notes.api.inputs import NoteInput, ReportInput, field_names
from notes.models import LINKS, Account, Note, Report, Withdrawal
from notes.transfer.lines import Line
from notes.transfer.spool import Entry, Spool
from notes.utils import bulk

NO_TEXT = dict.fromkeys(Note.TEXT, "")
NO_REPORT_TEXT = dict.fromkeys(Report.TEXT, "")


def store_notes(spool: Spool, entries: list[Entry]) -> int:
    here = _stored(Note, [entry.identity for entry in entries])
    entries = [entry for entry in entries if entry.identity["id"] not in here]
    authors = _accounts(spool, [entry.scopes for entry in entries])
    origins = {link["origin"] for e in entries for name in LINKS if (link := e.scopes.get(name))}
    stored = Note.objects.filter(among("origin", origins)).values_list("origin", "revision", "pk")
    known = {(origin, revision): pk for origin, revision, pk in stored}

    # Plain columns, since model instances would take as long as all the rest.
    notes = []
    for pk, entry in zip(bulk.next_ids(Note, len(entries)), entries, strict=True):
        note, scopes = _note_columns(entry), entry.scopes
        note["id"], note["account_id"] = pk, authors.get(scopes.get("actor_id", ""))
        for name in LINKS:
            if link := scopes.get(name):
                note[f"{name}_id"] = known.get((link["origin"], link["revision"]))
        known[note["origin"], note["revision"]] = pk
        notes.append(note)
    bulk.insert_columns(Note, notes)
    takebacks.uphold(erasure.WITHDRAWAL, [note["uid"] for note in notes])
    return sum(1 for entry in entries if entry.note)


def store_reports(spool: Spool, lines: list[Line], *, erased: bool = False) -> int:
    here = _stored(Report, lines)
    if marked := [line["id"] for line in lines if line.get("feed_erased")]:
        moderation.erase(Report.objects.filter(among("uid", marked)).values_list("pk", flat=True))
    lines = [line for line in lines if line["id"] not in here]
    authors = _accounts(spool, lines)
    references = [line.get("note_origin") or line["note_id"] for line in lines]
    notes = notes_by_reference(references, _locked())

    reports = []
    for pk, line, to in zip(bulk.next_ids(Report, len(lines)), lines, references, strict=True):
        columns: Line = {**content.report_columns(**_only(line, ReportInput))}
        columns["extra"] = line["extra"]
        if erased or line.get("feed_erased") or notes[to].is_withdrawn:
            columns |= NO_REPORT_TEXT | {"is_erased": True}
        identity = {"uid": line["id"], "origin": line["origin"], "created_at": _time(line)}
        keys = {"id": pk, "note_id": notes[to].pk, "account_id": authors[line["actor_id"]]}
        reports.append(columns | identity | keys)
    bulk.insert_columns(Report, reports)
    takebacks.uphold(erasure.ERASURE, [line["id"] for line in lines])
    return len(reports)


def store_withdrawals(lines: list[Line]) -> int:
    if not lines:
        return 0
    notes = notes_by_reference([line["origin"] for line in lines], _locked())
    here = set(Withdrawal.objects.filter(note__in=notes.values()).values_list("note", flat=True))
    lines = [line for line in lines if notes[line["origin"]].pk not in here]
    if published := [note for note in notes.values() if not note.is_withdrawn]:
        erasure.erase_notes(published)
    withdrawals = [
        {
            "id": pk,
            "note_id": notes[line["origin"]].pk,
            "withdrawn_at": _time(line),
            "operator": "import",
            "extra": line["extra"],
        }
        for pk, line in zip(bulk.next_ids(Withdrawal, len(lines)), lines, strict=True)
    ]
    bulk.insert_columns(Withdrawal, withdrawals)
    return len(withdrawals)


def erase_labels(uids: list[str]) -> None:
    """Also those that are empty, so that the next export passes the erasure on."""
    noted = TakeBack.objects.filter(kind=accounts.LABEL_ERASURE, record__in=uids).values("record")
    for account in Account.objects.filter(uid__in=uids).exclude(label="", uid__in=noted):
        accounts.erase_label(account)


def notes_by_reference(
    references: list[str], within: QuerySet[Note] | None = None
) -> dict[str, Note]:
    """By origin or id, which cannot be confused: an id has no slash."""
    notes = Note.objects.only("uid", "origin") if within is None else within
    origins = {reference for reference in references if "/" in reference}
    found: dict[str, Note] = {}
    for field, values in [("origin", origins), ("uid", set(references) - origins)]:
        if values:
            matching = notes.filter(among(field, values))
            found |= {getattr(note, field): note for note in matching}
    return found


def _locked() -> QuerySet[Note]:
    """Unlocked, a withdrawal could commit meanwhile and leave these reports' text behind."""
    return Note.objects.only("uid", "origin", "is_withdrawn").select_for_update(no_key=True)


def _note_columns(entry: Entry) -> Line:
    line = entry.identity
    columns = {"uid": line["id"], "origin": line["origin"], "revision": line["revision"]}
    columns["created_at"] = _time(line)
    if entry.note:
        columns |= content.note_columns(**_only(line, NoteInput)) | {"extra": line["extra"]}
    else:
        columns["topic_key"] = entry.scopes.get("topic_key", "")
    return columns | NO_TEXT | {"is_withdrawn": True} if entry.withdrawal else columns


def _accounts(spool: Spool, lines: Iterable[Line]) -> dict[str, int]:
    """The primary key of each author, whose account is made if it is new."""
    uids = list({uid: None for line in lines if (uid := line.get("actor_id"))})
    authors = dict(Account.objects.filter(among("uid", uids)).values_list("uid", "pk"))
    if not (missing := [uid for uid in uids if uid not in authors]):
        return authors
    labels, now = spool.labels(missing), timezone.now()
    ids = bulk.next_ids(Account, len(missing))
    new = [
        {"id": pk, "uid": uid, "label": labels.get(uid, ""), "created_at": now}
        for pk, uid in zip(ids, missing, strict=True)
    ]
    bulk.insert_columns(Account, new)
    takebacks.uphold(accounts.LABEL_ERASURE, missing)
    return authors | dict(zip(missing, ids, strict=True))


def _stored(model: type[Note | Report], lines: list[Line]) -> set[str]:
    records = model.objects.filter(among("uid", [line["id"] for line in lines]))
    return set(records.values_list("uid", flat=True))


def _only(line: Line, form: Any) -> Line:
    return {name: line[name] for name in field_names(form) if name in line}


def _time(line: Line) -> datetime:
    return datetime.fromisoformat(line.get("created_at") or line["withdrawn_at"])
