"""The search index in the admin: the search of notes, and the index's progress."""

from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpRequest

from changes.admin.lists import ListAdmin, Rows
from changes.admin.markup import Table
from changes.admin.overview import Verdict
from changes.admin.search_terms import Term
from changes.errors import Refusal
from changes.utils.text import many
from notes.models import Note
from notes.search import queries, terms
from notes.search.status import State, Status

WORDING = {
    State.CURRENT: "The search index has every published note.",
    State.BEHIND: "The search index may lack notes that were added lately.",
    State.BUILDING: "The search index is being built, so a search may miss notes.",
}


class FullTextSearch(ListAdmin):
    """Adds the notes that have the term's words or, if it is a URL, that link."""

    def indexed_matches(self, records: QuerySet[Note], term: Term) -> list[Q]:
        whole = super().indexed_matches(records, term)
        try:
            tokens = _tokens(term)
        except Refusal:
            return whole
        keys = queries.last_stored(records, tokens, self.list_per_page + 1)
        return [*whole, Q(pk__in=keys)] if keys else whole

    def rows(self, request: HttpRequest, records: QuerySet[Any], older: Q, term: Term) -> Rows:
        if not term.text:
            return super().rows(request, records, older, term)
        with queries.searching() as status:
            rows = super().rows(request, records, older, term)
        rows.remark = " ".join(filter(None, [rows.remark, _shortcoming(term, status)]))
        return rows


def status_table(request: HttpRequest, verdict: Verdict) -> Table | None:
    if not request.user.has_perm("notes.view_note"):
        verdict.is_partial = True
        return None
    with queries.searching() as status:
        if status.state is not State.CURRENT:
            verdict.delays.append(WORDING[status.state])
        return Table("Search", ["Index"], [[_describe(status)]])


def _shortcoming(term: Term, status: Status) -> str:
    """Why the notes' text cannot all be searched for the term. Empty if it can."""
    try:
        _tokens(term)
    except Refusal as refusal:
        return f"Bodies were not searched. {refusal.message}"
    return "" if status.state is State.CURRENT else _describe(status)


def _tokens(term: Term) -> list[str]:
    return terms.of_link(term.text) or terms.of_query(term.text)


def _describe(status: Status) -> str:
    left = f" Still to be indexed: about {many(status.waiting, 'note')}." if status.waiting else ""
    return WORDING[status.state] + left
