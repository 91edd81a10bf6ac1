"""URLs for a project's monitoring: `path("changes/", include("changes.monitoring"))`."""

import logging
from collections.abc import Iterator

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, transaction
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from changes.errors import RetryLater
from changes.feeds import Feed, registry
from changes.log import backlog, outages, reading

logger = logging.getLogger(__name__)


@transaction.non_atomic_requests
@require_safe
@never_cache
def health(request: HttpRequest) -> JsonResponse:
    """Anyone may ask, so a problem names its feed and model, and no record or error."""
    problems = [problem for feed in registry.values() for problem in _problems(feed)]
    body = {"status": "failing" if problems else "ok", "problems": problems}
    return JsonResponse(body, status=503 if problems else 200)


def _problems(feed: Feed) -> Iterator[str]:
    try:
        if reading.peek(feed).backlog:
            backlog.check(feed)
        yield from map(str, outages.outages_of(feed))
    except RetryLater as refusal:
        yield refusal.message
    except (Error, ImproperlyConfigured) as error:
        logger.error("The health check cannot read the feed %s: %s", feed.name, error)
        yield f"The feed {feed.name} cannot be read. The server's log has the cause."


app_name = "changes"
urlpatterns = [path("health", health, name="health")]
