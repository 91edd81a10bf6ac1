from typing import Any

from django.conf import settings
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from changes.errors import RetryLater
from feedsite.web.throttling import spend


class FeedsiteAdmin(AdminSite):
    site_header = site_title = "Feedsite"
    site_url = f"{settings.FORCE_SCRIPT_NAME or ''}/"
    index_title = "Status"
    # Ids are long, and the lists need the width.
    enable_nav_sidebar = False

    def index(self, request: HttpRequest, extra_context: Any = None) -> TemplateResponse:
        # Importing the engine's admin registers its models with this site, which must exist first.
        from changes.admin.dashboard import dashboard

        return super().index(request, dashboard(request))

    def login(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        try:
            if request.method == "POST":
                spend(request, "logins")
        except RetryLater as refusal:
            context = self.each_context(request) | {"message": refusal.message}
            headers = {"Retry-After": str(refusal.wait)}
            return TemplateResponse(
                request, "admin/throttled.html", context, status=429, headers=headers
            )
        return super().login(request, extra_context)
