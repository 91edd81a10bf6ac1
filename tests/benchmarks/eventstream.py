"""django-eventstream with its database storage, which is what lets its readers resume."""

import os

import dj_database_url
import django
from django.conf import settings

settings.configure(
    SECRET_KEY="benchmark",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["django_eventstream"],
    DATABASES={"default": dj_database_url.parse(os.environ["DATABASE_URL"])},
    EVENTSTREAM_STORAGE_CLASS="django_eventstream.storage.DjangoModelStorage",
)
django.setup()

from django.core.asgi import get_asgi_application  # noqa: E402
from django.http import HttpResponse  # noqa: E402
from django.urls import include, path  # noqa: E402
from django_eventstream import send_event  # noqa: E402
from django_eventstream.views import get_listener_manager  # noqa: E402


def post(request):
    send_event("crowd", "message", {"sequence": 1, "filler": "x" * 600})
    return HttpResponse()


def held(request):
    return HttpResponse(str(len(get_listener_manager().listeners_by_channel.get("crowd", ()))))


urlpatterns = [
    path("", post),
    path("held", held),
    path("stream/", include("django_eventstream.urls"), {"channels": ["crowd"]}),
]
application = get_asgi_application()
