"""Lets an index find the names that end with a domain, by holding their ends backwards."""

from typing import Any

from django.db.models import CharField, Func, Q
from django.db.models.lookups import Range

# The index holds this many characters. Changing it needs a new index.
LENGTH = 32


class ReversedEnd(Func):
    arity = 1
    output_field = CharField()
    template = f'(reverse(right(%(expressions)s, {LENGTH})) COLLATE "C")'

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        # Django's own reverse() is in Python, so other programs could not write to the table.
        characters = (f"substr(%(expressions)s, -{n + 1}, 1)" for n in range(LENGTH))
        return self.as_sql(compiler, connection, template=f"({' || '.join(characters)})")


def may_end_with(field: str, text: str) -> Q:
    """True of every ASCII name that does, and of a few more."""
    start = text[::-1][:LENGTH]
    return Q(Range(ReversedEnd(field), (start, f"{start}\x7f")))
