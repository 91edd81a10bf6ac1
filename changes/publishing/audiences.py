"""`where` and `scopes`: whether a published record is shown, and to whom."""

from collections.abc import Iterator, Mapping, MappingView, Sequence
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db import connection
from django.db.models import ForeignKey, Model

from changes.capture import relations
from changes.publishing.documents import Document, plain
from changes.utils.attempts import attempt
from changes.utils.times import in_default_zone

# The names of a path that ends in a column.
Names = tuple[str, ...]
Condition = tuple[Names, list[Any]]


class Audience:
    """Paths through one list are about the same row of it, as in one call of `filter`."""

    def __init__(
        self, model: type[Model], scopes: Mapping[str, str], where: Mapping[str, object]
    ) -> None:
        self.document = Document(model)
        self.scopes = {name: self._add(path, "scopes")[0] for name, path in scopes.items()}
        self.where: list[Condition] = []
        for path, wanted in where.items():
            names, field = self._add(path, "where")
            values = wanted if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
            self.where.append((names, [form for it in values for form in _forms(field, it)]))

    def scopes_of(self, row: dict[str, Any]) -> dict[str, list[Any]] | None:
        """For a row that `document` has built. None if it does not match `where`."""
        if (matching := _matching(row, self.where) if self.where else row) is None:
            return None
        return {name: list(_values(matching, names)) for name, names in self.scopes.items()}

    def _add(self, path: object, option: str) -> tuple[Names, Any]:
        where, model = f"{option}={path!r}", self.document.model
        *through, last = text_of(path, option).split("__")
        for name in through:
            found = relations.member(model, name, where, is_last=False)
            model = relations.step_of(model, found).joins[-1].model
        found, end = relations.member(model, last, where, is_last=True), [last]
        # A relation stands for its primary key, as an instance does, whatever its `to_field` is.
        if isinstance(found, ForeignKey) and found.target_field.primary_key:
            end = [found.attname]
        elif not relations.is_column(model, found) or (found.is_relation and last == found.name):
            end = [last, "pk"]
        names = (*through, *end)
        return names, self.document.add("__".join(names), where)


def text_of(path: object, option: str) -> str:
    if not isinstance(path, str):
        raise ImproperlyConfigured(f'A path in {option} is a text, such as "customer__email".')
    return path


def _matching(row: dict[str, Any] | None, where: Sequence[Condition]) -> dict[str, Any] | None:
    """The row with only the related rows that match. A missing row has None in each column."""
    kept = dict(row or {})
    for name in {names[0] for names, _ in where}:
        value = kept.get(name)
        if not all(value in wanted for names, wanted in where if names == (name,)):
            return None
        if inner := [
            (names[1:], wanted) for names, wanted in where if names[0] == name and names[1:]
        ]:
            rows = (value if isinstance(value, list) else [value]) or [None]
            kept[name] = [it for one in rows if (it := _matching(one, inner)) is not None]
            if not kept[name]:
                return None
    return kept


def _values(value: Any, names: Names) -> Iterator[Any]:
    if isinstance(value, list):
        for it in value:
            yield from _values(it, names)
    elif names and value:
        yield from _values(value.get(names[0]), names[1:])
    elif not names:
        yield value


def _forms(field: Any, value: object) -> list[Any]:
    """A value of `where`, as a document may hold it."""
    if value is None:
        return [None]
    try:
        found = in_default_zone(_parsed(field, value))
    except (ValidationError, TypeError, ValueError) as error:
        cause = " ".join(error.messages) if isinstance(error, ValidationError) else error
        raise ImproperlyConfigured(f"where has a wrong value for {field}: {cause}") from None
    forms = [found]
    if hasattr(field, "from_db_value") and not type(field).__module__.startswith("django."):
        forms.append(attempt(partial(field.from_db_value, found, None, connection), found))
    return [attempt(partial(plain, field, it), it) for it in forms]


def _parsed(field: Any, value: object) -> Any:
    if isinstance(value, Model):
        return _key_of(field, value)
    # A text field would take any of these as its text, and then no record would match.
    is_computed = callable(value) or hasattr(value, "resolve_expression")
    if not (is_computed or isinstance(value, Iterator | MappingView | range)):
        found = getattr(field, "output_field", field).to_python(value)
        if not (isinstance(value, Mapping) and isinstance(found, str)):
            return found
    raise TypeError(f"It takes a value or a list of values, and no {type(value).__name__}.")


def _key_of(field: Any, record: Model) -> Any:
    """The value that the field has for this record."""
    for key in (field.is_relation and field.target_field, field.primary_key and field):
        if key and isinstance(record, key.model) and getattr(record, key.attname) is not None:
            return key.to_python(getattr(record, key.attname))
    raise ValueError(f"That {record._meta.label} is not saved, or is of another model.")
