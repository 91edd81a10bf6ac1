from django.urls import path, register_converter
from django.urls.converters import StringConverter

from notes.api import views
from notes.feeds import feed
from notes.models import ID_PATTERN


class IdConverter(StringConverter):
    regex = ID_PATTERN


register_converter(IdConverter, "record")

urlpatterns = [
    path("account/key", views.AccountKey.as_view()),
    path("changes", feed.as_view()),
    path("notes", views.Notes.as_view()),
    path("notes/<record:id>", views.OneNote.as_view()),
    path("notes/<record:id>/reports", views.Reports.as_view()),
    path("notes/<record:id>/withdraw", views.Withdraw.as_view()),
    path("reports/<record:id>", views.OneReport.as_view()),
    path("register", views.Register.as_view()),
]
