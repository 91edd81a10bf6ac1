from django.contrib import admin
from django.urls import include, path

from feedsite import monitoring, pages

urlpatterns = [
    path("", include("notes.urls")),
    path("", include("feedsite.directory.urls")),
    path("", pages.Home.as_view()),
    path("llms.txt", pages.ForAgents.as_view(), name="llms"),
    path("openapi.json", pages.OpenApi.as_view(), name="openapi"),
    path("docs", pages.Reference.as_view(), name="reference"),
    path("healthz", monitoring.Health.as_view()),
    path("metrics", monitoring.Metrics.as_view()),
    path("admin/", admin.site.urls),
]

handler400 = "feedsite.http.errors.bad_request"
handler404 = "feedsite.http.errors.not_found"
handler500 = "feedsite.http.errors.server_error"
