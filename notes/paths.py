from urllib.parse import quote

from django.conf import settings


def note_path(uid: str) -> str:
    return f"/notes/{quote(uid)}"


def report_path(uid: str) -> str:
    return f"/reports/{quote(uid)}"


def absolute(path: str) -> str:
    return f"{settings.FEEDSITE_URL}{path}"
