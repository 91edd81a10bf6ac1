"""The filters that a record's page links to. Each is offered only while it is in use."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from changes.admin.filters import RelatedFilter
from feedsite.directory.actions import bindings


class Under(admin.SimpleListFilter):
    title = "domain"
    parameter_name = "under"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, f"Under {value}")] if (value := self.value()) else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(bindings.under(str(self.value())))


class ByOrganization(RelatedFilter):
    title = parameter_name = "organization"


class ByClaim(RelatedFilter):
    title = parameter_name = "claim"
