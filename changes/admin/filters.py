"""The filter behind a link from a record to a list."""

from typing import Any

from django.contrib import admin
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest


class RelatedFilter(admin.SimpleListFilter):
    """Keeps the rows whose foreign key, named by `parameter_name`, refers to one record.

    The filter is shown only while in use. The foreign key needs an index in the list's order.
    """

    # The field of the related record that the parameter holds.
    key = "pk"
    # A further condition on the rows, and its label.
    condition = Q()
    condition_in_words = ""
    record: Model | None = None

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        if not (value := self.value()):
            return []
        model = model_admin.opts.get_field(self.parameter_name).related_model
        self.record = model._default_manager.filter(**{self.key: value}).first()
        if not self.record:
            return []
        words = [model_admin.name_of(self.record), self.condition_in_words]
        return [(value, ", ".join(filter(None, words)))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(self.condition, **{str(self.parameter_name): self.record})
