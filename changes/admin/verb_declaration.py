"""`Verb` declares an admin action, and `Done` reports its result."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from django import forms
from django.db.models import Model

from changes.admin.markup import Link, Table
from changes.errors import Refusal

F = TypeVar("F", bound=Callable[..., "Done"])
# One part of a preview. A string or a link is shown as a paragraph.
Part = str | Link | Table


class Live(str):
    """A preview's cell that changes by itself, as a lag does. That needs no new confirmation."""

    __slots__ = ()


class RecordForm(forms.Form):
    """A verb's form whose choices depend on the record."""

    def fit(self, record: Any) -> None:
        raise NotImplementedError


def unless_refused(check: Callable[[Any], object]) -> Callable[[Any], bool]:
    """A verb's `when`, from the check that its action makes."""

    def when(record: Any) -> bool:
        try:
            check(record)
        except Refusal:
            return False
        return True

    return when


@dataclass(frozen=True)
class Done:
    # The message is stored, so it must hold no secret, and no text that a user could have erased.
    message: str
    # A record that the verb created, to show next.
    record: Model | None = None
    # A secret's name and text, to show once.
    secret: tuple[str, str] | None = None
    changed: bool = True
    # The records whose history gets the entry, if not the verb's own records.
    touched: Sequence[Model] = ()
    # False shows the message as a warning, although the verb ran.
    is_good: bool = True


@dataclass(frozen=True)
class Verb:
    """Marks a method that takes the request, its record if it has one, and the form's fields.

    The method's docstring is the confirmation text.
    """

    label: str
    # Whether the verb applies to a record. None puts the button on the list instead.
    when: Callable[[Any], object] | None = None
    # Whether the verb takes a list of ticked records.
    many: bool = False
    form: type[forms.Form] = forms.Form
    # The codenames of all the required permissions, separated by spaces.
    permissions: str = "change_{model}"
    # Gets the admin, the record, and the fields once they are valid. The verb acts only if the page
    # showed the preview's current rows. Given fields, the preview may raise a Refusal.
    preview: Callable[..., Iterable[Part]] | None = None
    # False for a verb that waits for the network, or commits in parts.
    atomic: bool = True
    # Adds to the admin's `fingerprint` of the record, for this verb alone.
    fingerprint: Callable[[Any], object] = lambda record: None

    def __call__(self, method: F) -> F:
        vars(method)["verb"] = self
        return method


def paragraphs(method: Callable[..., Done]) -> list[str]:
    return [text for text in (inspect.getdoc(method) or "").split("\n\n") if text]
