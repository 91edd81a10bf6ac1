"""Links, tables and other parts of admin pages. Users' text is escaped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import Model
from django.utils import timezone
from django.utils.html import format_html
from django.utils.text import Truncator

from changes.log.status import MOST_COUNTED
from changes.models import Event
from changes.utils.text import many


@dataclass(frozen=True)
class Link:
    """A link to a record or a list. A user who may not view the target sees only the text."""

    text: str
    model: type[Model]
    pk: Any = None
    query: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    # A cell may be a record or a link.
    rows: Sequence[Sequence[Any]]
    footer: Link | str = ""


def events_link(value: str, by: str = "record") -> Link:
    """A link to the events of a record id or, with `by="subject"`, of a subject."""
    return Link("Show in the event browser", Event, query={by: value})


def verbatim(text: str) -> str:
    return format_html('<pre class="verbatim" dir="auto">{}</pre>', text) if text else "-"


def copyable(text: str) -> str:
    button = '<button type="button" class="button">Copy</button>'
    return format_html(f'<span class="copy"><code>{{}}</code>{button}</span>', text)


def short(text: str) -> str:
    return Truncator(text).chars(100)


def warning(text: str) -> str:
    return format_html('<strong class="warning">{}</strong>', text)


def moment(at: datetime) -> str:
    """A time in the zone of the rest of the admin, with that zone's name."""
    return f"{at.astimezone(timezone.get_current_timezone()):%Y-%m-%d %H:%M:%S %Z}"


def counted(count: int, noun: str) -> str:
    """For a count that stops at `MOST_COUNTED`."""
    return many(count, noun, or_more=count >= MOST_COUNTED)
