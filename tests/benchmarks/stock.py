"""A stock DRF list of the same notes: the settings, URLs and WSGI application of a new project."""

import os

import dj_database_url
from django.conf import settings
from django.core.wsgi import get_wsgi_application

settings.configure(
    SECRET_KEY="benchmark",
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    DATABASES={"default": dj_database_url.parse(os.environ["DATABASE_URL"], conn_max_age=None)},
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "changes", "notes"],
    MIDDLEWARE=[
        "django.middleware.security.SecurityMiddleware",
        "django.middleware.common.CommonMiddleware",
    ],
)
application = get_wsgi_application()

from django.urls import path  # noqa: E402
from rest_framework import generics, pagination, serializers  # noqa: E402

from notes.models import Note  # noqa: E402


class NoteSerializer(serializers.ModelSerializer):
    class Meta:
        model = Note
        fields = [
            "id",
            "kind",
            "uid",
            "origin",
            "revision",
            "account",
            "topic",
            "title",
            "created_at",
        ]


class Pages(pagination.CursorPagination):
    ordering = "id"
    page_size_query_param = "limit"


notes = Note.objects.only(*NoteSerializer.Meta.fields)
view = generics.ListAPIView.as_view(
    queryset=notes, serializer_class=NoteSerializer, pagination_class=Pages
)
urlpatterns = [path("notes", view)]
