"""Django's middleware for browsers, limited to the admin and static files.

On the API it would cost time, and could put a cookie or a Vary header in a shared cache.
"""

from typing import Any

from django.contrib.auth.middleware import AuthenticationMiddleware
from django.contrib.messages.middleware import MessageMiddleware
from django.contrib.sessions.middleware import SessionMiddleware
from django.http import HttpRequest
from django.middleware.common import CommonMiddleware
from whitenoise.middleware import WhiteNoiseMiddleware


def is_admin(request: HttpRequest) -> bool:
    return f"{request.path_info}/".startswith("/admin/")


def is_for_browser(request: HttpRequest) -> bool:
    return is_admin(request) or request.path_info.startswith("/static/")


class BrowserOnly:
    get_response: Any

    def __call__(self, request: HttpRequest) -> Any:
        if is_for_browser(request):
            return super().__call__(request)  # type: ignore[misc]
        return self.get_response(request)


class StaticFiles(BrowserOnly, WhiteNoiseMiddleware):  # type: ignore[misc]
    pass


class Sessions(BrowserOnly, SessionMiddleware):
    pass


class AppendSlash(BrowserOnly, CommonMiddleware):
    pass


class Logins(BrowserOnly, AuthenticationMiddleware):
    pass


class Messages(BrowserOnly, MessageMiddleware):
    pass
