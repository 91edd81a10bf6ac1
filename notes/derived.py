"""Finds the notes that correct a note or build on it, also by way of withdrawn ones."""

from typing import NamedTuple

from django.db.models import F, Q, Subquery

from notes.models import Note
from notes.paging import EachKey, LeadingColumn, for_each

# For each note, this many of the newest are read: its author's, all published, and all withdrawn.
MOST_READ = 20
# For each note on a page, the search goes through at most this many withdrawn ones. It stops
# sooner at other people's, so that they cannot use up the author's share.
MOST_FOLLOWED, MOST_OF_OTHERS = 25, 5


class Derived(NamedTuple):
    """Sorts the author's own above others', and newer above older."""

    is_own: bool
    created_at: object
    key: int
    is_direct: bool


def find(notes: list[Note]) -> dict[int, list[Derived]]:
    """By each note's key, the published notes that are derived from it, in the order to show."""
    found: dict[int, list[Derived]] = {note.pk: [] for note in notes}
    followed = dict.fromkeys(found, 0)
    # Pairs of a note on the page and the key whose derived notes count as that note's.
    pending = [(note, note.pk) for note in notes]
    while pending:
        rows, parents, pending = _children([key for _, key in pending]), pending, []
        for note, parent in parents:
            children = [
                (Derived(account == note.account_id, at, key, parent == note.pk), is_withdrawn)
                for of, key, at, account, is_withdrawn in rows
                if of == parent
            ]
            for it, is_withdrawn in sorted(children, reverse=True):
                if not is_withdrawn:
                    found[note.pk].append(it)
                elif followed[note.pk] < (MOST_FOLLOWED if it.is_own else MOST_OF_OTHERS):
                    followed[note.pk] += 1
                    pending.append((note, it.key))
    return {key: sorted(each, reverse=True) for key, each in found.items()}


def _children(keys: list[int]) -> set[tuple[int, int, object, int | None, bool]]:
    derived = Note.objects.filter(LeadingColumn(F("derived_from"), EachKey()))
    author = Subquery(Note.objects.filter(pk=EachKey()).values("account"))
    newest = derived.order_by("-derived_from", "-created_at", "-pk").values_list(
        "derived_from", "pk", "created_at", "account", "is_withdrawn"
    )
    conditions = Q(account=author), Q(is_withdrawn=False), Q(is_withdrawn=True)
    return set(for_each(sorted(set(keys)), *(newest.filter(it)[:MOST_READ] for it in conditions)))
