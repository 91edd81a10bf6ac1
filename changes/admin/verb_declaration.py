"""How an admin declares a verb, and says what it did."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from django import forms
from django.db.models import Model

from changes.admin.markup import Link, Table

F = TypeVar("F", bound=Callable[..., "Done"])
# Of a preview. A text or a link is a paragraph.
Part = str | Link | Table


@dataclass(frozen=True)
class Done:
    # It is stored, so it must hold no text that a user could have erased, and no secret.
    message: str
    # To show next, if the verb made it.
    record: Model | None = None
    # Its name and its text, to show once.
    secret: tuple[str, str] | None = None
    changed: bool = True
    # Whose history it goes into, if not that of the verb's own records.
    touched: Sequence[Model] = ()
    # False if the operator should take notice, although the verb ran.
    is_good: bool = True


@dataclass(frozen=True)
class Verb:
    """Marks a method that takes the request, its record if it has one, and the form's fields.

    The method's docstring is the confirmation text.
    """

    label: str
    # Whether it applies to a record. None puts the button on the list instead.
    when: Callable[[Any], object] | None = None
    # It takes a list of records, which can be ticked.
    many: bool = False
    form: type[forms.Form] = forms.Form
    # The codenames of all the permissions that it needs.
    permissions: str = "change_{model}"
    # Gets the admin, the record, and the fields once they are valid. The verb acts only after its
    # tables have been shown as they then are. Given fields, it may raise a Refusal.
    preview: Callable[..., Iterable[Part]] | None = None
    # False for one that waits for the network, or commits in parts.
    atomic: bool = True
    # Adds to the admin's `fingerprint` of the record, for this verb alone.
    fingerprint: Callable[[Any], object] = lambda record: None

    def __call__(self, method: F) -> F:
        vars(method)["verb"] = self
        return method


def paragraphs(method: Callable[..., Done]) -> list[str]:
    return [text for text in (inspect.getdoc(method) or "").split("\n\n") if text]
