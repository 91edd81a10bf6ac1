from django.contrib import admin
from django.urls import include, path

urlpatterns = [
    path("", include("notes.urls")),
    path("", include("feedsite.directory.urls")),
    path("admin/", admin.site.urls),
]

handler400 = "feedsite.http.errors.bad_request"
handler404 = "feedsite.http.errors.not_found"
handler500 = "feedsite.http.errors.server_error"
