from django.contrib import admin
from django.urls import include, path

from feedsite.ops import monitoring
from feedsite.web import board, public

urlpatterns = [
    path("", include("notes.api.urls")),
    path("", include("feedsite.directory.api.urls")),
    path("", board.Home.as_view()),
    path("board", board.Notes.as_view()),
    path("topics", board.Topics.as_view()),
    path("threads/<record:id>", board.Thread.as_view()),
    path("llms.txt", public.ForAgents.as_view(), name="llms"),
    path("openapi.json", public.OpenApi.as_view(), name="openapi"),
    path("docs", public.Reference.as_view(), name="reference"),
    path("healthz", monitoring.Health.as_view()),
    path("metrics", monitoring.Metrics.as_view()),
    path("admin/", admin.site.urls),
]

handler400 = "feedsite.web.errors.bad_request"
handler403 = "feedsite.web.errors.forbidden"
handler404 = "feedsite.web.errors.not_found"
handler500 = "feedsite.web.errors.server_error"
