"""A base for admins of large tables whose records change only through actions."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.db.models import Q, QuerySet
from django.http import HttpRequest

BEFORE = "before"


class UncountedList(ChangeList):
    """Pages by key, newest first. Django's own list counts the whole table."""

    model_admin: "RecordAdmin"

    def get_filters_params(self, params: Any = None) -> Any:
        # Dropped from the list's own parameters, so that choosing a filter starts at the top.
        self.params.pop(BEFORE, None)
        self.filter_params.pop(BEFORE, None)
        return super().get_filters_params(params)

    def get_results(self, request: HttpRequest) -> None:
        key, records = self.model_admin.page_key, self.queryset
        try:
            if before := request.GET.get(BEFORE):
                records = records.filter(**{f"{key}__lt": before.replace("\0", "")})
        except ValueError:
            raise IncorrectLookupParameters from None
        rows = self.model_admin.newest(request, records.order_by(f"-{key}"))
        self.result_list = rows
        self.result_count = self.full_result_count = len(rows)
        self.show_full_result_count = self.show_admin_actions = False
        self.can_show_all = self.multi_page = False
        self.newest_url = self.get_query_string() if before else None
        full = len(rows) >= self.list_per_page
        self.older_url = self.get_query_string({BEFORE: getattr(rows[-1], key)}) if full else None


class RecordAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    change_list_template = "admin/changes/record_list.html"
    change_form_template = "admin/changes/record.html"
    actions = None
    list_per_page = 50
    show_facets = admin.ShowFacets.NEVER
    sortable_by = ()
    page_key = "pk"

    class Media:
        css = {"all": ("changes/admin.css",)}  # noqa: RUF012
        js = ("changes/copy.js",)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return UncountedList

    def newest(self, request: HttpRequest, records: QuerySet[Any]) -> list[Any]:
        return list(records[: self.list_per_page])

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        term = search_term.strip()
        return self.search(queryset, term) if term else queryset, False

    def search(self, records: QuerySet[Any], term: str) -> QuerySet[Any]:
        """Exact matches, which indexes can find."""
        return records.filter(Q(*[(field, term) for field in self.search_fields], _connector=Q.OR))

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        return None if "\0" in object_id else super().get_object(request, object_id, from_field)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
