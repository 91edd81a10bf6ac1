"""Sets the language, time zone and database, so that a project's code gives one answer anywhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.utils import timezone, translation

from changes.feeds import Feed
from changes.pipeline import observation
from changes.utils import query_caches
from changes.utils.primary import reading_primary


@contextmanager
def project_defaults() -> Iterator[None]:
    with reading_primary(), translation.override(settings.LANGUAGE_CODE), timezone.override(None):
        yield


@contextmanager
def describing(feed: Feed) -> Iterator[None]:
    """Load and describe a feed's records inside this. It holds for one thread."""
    with project_defaults(), query_caches.bypassed(), feed.around(), observation.listening():
        yield
