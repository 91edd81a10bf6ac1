"""Lists that stay fast at any size: they page by key, count nothing, and bound their scans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from changes.admin.filters import RelatedFilter
from changes.admin.markup import short
from changes.admin.search_terms import Term, read_term

BEFORE = "before"


@dataclass
class Rows:
    found: list[Any]
    # Where the next page starts, if there may be one.
    older: object = None
    remark: str = ""


def first_keys(records: QuerySet[Any], most: int) -> list[Any]:
    """The first `most` keys. For whole rows, PostgreSQL may walk the primary key, not an index."""
    return list(records.values_list("pk", flat=True)[:most])


class UncountedList(ChangeList):
    """A list with no count. A bad parameter gives an error, where Django would show all rows."""

    model_admin: "ListAdmin"
    # The label of each filter in use.
    active_filters: Sequence[str] = ()
    error = ""

    def get_filters_params(self, params: Any = None) -> Any:
        # Drop `BEFORE`, so that choosing a filter starts at the first page.
        self.params.pop(BEFORE, None)
        self.filter_params.pop(BEFORE, None)
        return super().get_filters_params(params)

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Any]:
        self.filter_specs, self.has_filters = [], False
        given = {name: " and ".join(it) for name, it in self.get_filters_params().items()}
        if any("\0" in it for _, values in request.GET.lists() for it in values):
            self.error = "The search or a filter contains a NUL character."
            return self.root_queryset.none()
        try:
            queryset = super().get_queryset(request, exclude_parameters)
            applied = self.applied_filters()
        except (IncorrectLookupParameters, ValidationError, ValueError):
            queryset, applied = self.root_queryset.none(), {}
        self.active_filters = list(applied.values())
        bad = [name for name in given if name not in applied or self.filter_params[name][1:]]
        if bad:
            values = ", ".join(f"{name}={short(given[name])}" for name in bad)
            self.error = f"This list cannot be filtered by {values}."
        return queryset.none() if bad else queryset

    def applied_filters(self) -> dict[str, str]:
        """Each applied filter's label, by parameter. Django ignores values that are no choice."""
        specs: list[Any] = self.filter_specs
        return {
            name: f"{spec.title}: {choice['display']}"
            for spec in specs
            for name in spec.used_parameters
            for choice in spec.choices(self)
            if choice["selected"]
        }

    def get_results(self, request: HttpRequest) -> None:
        before = request.GET.get(BEFORE, "")
        try:
            older = self.model_admin.older_than(before) if before and not self.error else Q()
            records = self.queryset.filter(older)
        except ValueError:
            self.error = f"This list has no page {BEFORE}={short(before)}."
        if self.error:
            self.rows = Rows([])
        else:
            self.rows = self.model_admin.rows(request, records, older, read_term(self.query))
        self.result_list = self.rows.found
        self.result_count = self.full_result_count = len(self.result_list)
        self.show_full_result_count = self.can_show_all = self.multi_page = False
        self.show_admin_actions = bool(self.result_list)
        self.newest_url = self.get_query_string() if before else None
        self.older_url = self.rows.older and self.get_query_string({BEFORE: self.rows.older})


class ListAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """A list whose search matches parts of `search_fields` in the newest `most_scanned` rows."""

    change_list_template = "admin/changes/record_list.html"
    list_per_page = 50
    most_scanned = 20_000
    order_in_words = "last stored first"
    show_facets = admin.ShowFacets.NEVER
    sortable_by = ()
    ordering: ClassVar[Any] = ("-pk",)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return UncountedList

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        return queryset, False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Allow only the list's filters, or a secret field could be guessed letter by letter."""
        return lookup in [getattr(it, "parameter_name", f"{it}__exact") for it in self.list_filter]

    def older_than(self, key: str) -> Q:
        return Q(pk__lt=key)

    def whole_matches(self, term: Term) -> list[Q]:
        """Conditions for exact matches. Each must use an index, to find records of any age."""
        return [Q(pk__in=term.pieces)]

    def indexed_matches(self, records: QuerySet[Any], term: Term) -> list[Q]:
        """The `whole_matches` that some of `records` meet."""
        return [it for it in self.whole_matches(term) if records.filter(it).exists()]

    def rows(self, request: HttpRequest, records: QuerySet[Any], older: Q, term: Term) -> Rows:
        if not term.text:
            return self.newest(records, [Q()])
        whole = self.indexed_matches(records, term)
        if not term.core or (whole and term.is_url):
            return self.newest(records, whole) if whole else Rows([])
        in_part = term.found_in(self.search_fields)
        scanned = records if self.has_related_filter(request) else self.scanned().filter(older)
        keys = scanned.order_by(*self.ordering).values_list("pk", flat=True)
        if len(edge := keys[self.most_scanned - 1 : self.most_scanned + 1]) < 2:
            return self.newest(records, [*whole, in_part])
        if whole:
            rows = self.newest(records, whole)
            rows.remark = "Only whole matches are shown, since the list is long."
            return rows
        rows = self.newest(records.filter(self.as_new_as(edge[0])), [in_part])
        if not rows.older:
            rows.older = edge[0]
            rows.remark = f"{self.most_scanned:,} were searched. Older searches the next."
        return rows

    def has_related_filter(self, request: HttpRequest) -> bool:
        return any(
            isinstance(it, type)
            and issubclass(it, RelatedFilter)
            and it.parameter_name in request.GET
            for it in self.list_filter
        )

    def scanned(self) -> QuerySet[Any]:
        """The records that the list holds when it has no filter."""
        return QuerySet(self.model)

    def as_new_as(self, key: Any) -> Q:
        return Q(pk__gte=key)

    def newest(self, records: QuerySet[Any], conditions: list[Q]) -> Rows:
        """The newest page of matches. Each condition gets its own query: OR would use no index."""
        most, records = self.list_per_page, records.order_by(*self.ordering)
        keys = [key for it in conditions for key in first_keys(records.filter(it), most + 1)]
        found = list(records.filter(pk__in=keys)[: most + 1])
        return Rows(found[:most], found[most - 1].pk if found[most:] else None)
