"""Template filters for users' text."""

from django import template
from django.utils.html import format_html

from notes import legible
from notes.api.fields import HTTP_URL

register = template.Library()

register.filter(legible.visible)
register.filter(legible.title_of)
register.filter(legible.topic_of)
register.filter(legible.name_of)


@register.filter
def external_link(url: str) -> str:
    """Anything but an http(s) URL stays text, whatever has stored it."""
    text = format_html('<bdi dir="ltr">{}</bdi>', legible.address(url))
    if not HTTP_URL.match(url):
        return text
    return format_html('<a href="{}" rel="nofollow ugc noreferrer">{}</a>', url, text)
