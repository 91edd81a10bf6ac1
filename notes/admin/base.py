"""What the admins of notes and of reports share."""

from typing import Any, ClassVar

from django.contrib import admin
from django.db.models import Q

from changes.admin.filters import RelatedFilter
from changes.admin.search_terms import Term
from changes.admin.verbs import VerbAdmin
from notes import legible
from notes.models import Account, Note, Report


def title_of(note: Note) -> str:
    title = legible.visible(note.title) or note.uid
    return f"Withdrawn note {note.uid}" if note.is_withdrawn else title


def referring_to(field: str, model: type[Account | Note], term: Term) -> list[Q]:
    """Looks the keys up first. With a subquery, the database would not use the index."""
    return [
        Q((field, pk))
        for pk in model.objects.filter(uid__in=term.pieces).values_list("pk", flat=True)
    ]


class ByAuthor(RelatedFilter):
    title = "author"
    parameter_name = "account"
    key = "uid"


class PostAdmin(VerbAdmin):
    list_select_related: ClassVar[Any] = ("account",)

    @admin.display(description="author")
    def author(self, post: Note | Report) -> str:
        return legible.name_of(post.account) if post.account else "-"
