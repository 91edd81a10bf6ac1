"""The filters that a record's page links to. Each is offered only while it is in use."""

from typing import Any, ClassVar

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from feedsite.directory.actions import bindings
from feedsite.directory.models import Claim, Organization, Record


class LinkedFilter(admin.SimpleListFilter):
    def label(self, value: str) -> str:
        raise NotImplementedError

    def condition(self, value: str) -> Q:
        raise NotImplementedError

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, self.label(self.text()))] if (value := self.value()) else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(self.condition(self.text()))

    def text(self) -> str:
        return str(self.value()).replace("\0", "")


class Under(LinkedFilter):
    title = "domain"
    parameter_name = "under"

    def label(self, value: str) -> str:
        return f"Under {value}"

    def condition(self, value: str) -> Q:
        return bindings.under(value)


class ByRecord(LinkedFilter):
    """Its parameter is named after the foreign key."""

    model: ClassVar[type[Record]]

    def label(self, value: str) -> str:
        return str(self.model._default_manager.filter(pk=value).first() or value)

    def condition(self, value: str) -> Q:
        return Q((str(self.parameter_name), value))


class ByOrganization(ByRecord):
    title = parameter_name = "organization"
    model = Organization


class ByClaim(ByRecord):
    title = parameter_name = "claim"
    model = Claim
