"""Links and fragments for admin pages. Users' text is escaped."""

from django.db.models import Model
from django.urls import NoReverseMatch, reverse
from django.utils.html import format_html
from django.utils.http import urlencode


def admin_url(record: Model | None) -> str | None:
    if record is None:
        return None
    try:
        return reverse(
            f"admin:{record._meta.app_label}_{record._meta.model_name}_change", args=[record.pk]
        )
    except NoReverseMatch:
        return None


def search_link(model_path: str, term: str, text: str) -> str:
    url = reverse(f"admin:{model_path}_changelist")
    return format_html('<a href="{}?{}">{}</a>', url, urlencode({"q": term}), text)


def events_link(term: str) -> str:
    return search_link("changes_event", term, "Show in the event browser")


def verbatim(text: str) -> str:
    return format_html('<pre class="verbatim">{}</pre>', text) if text else "-"


def copyable(text: str) -> str:
    button = '<button type="button" class="button">Copy</button>'
    return format_html(f'<span class="copy"><code>{{}}</code>{button}</span>', text)
