"""URLs for a project's monitoring: `path("changes/", include("changes.monitoring"))`."""

from importlib.util import find_spec

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from changes.conf import conf
from changes.monitoring import problems
from changes.utils.tokens import bearer_token


@transaction.non_atomic_requests
@require_safe
@never_cache
def health(request: HttpRequest) -> JsonResponse:
    found = problems.find()
    body = {"status": "failing" if found else "ok", "problems": found}
    return JsonResponse(body, status=503 if found else 200)


@transaction.non_atomic_requests
@require_safe
@never_cache
def metrics(request: HttpRequest) -> HttpResponse:
    if not conf.METRICS_TOKEN:
        raise Http404("Set CHANGES_METRICS_TOKEN to serve metrics.")
    if not constant_time_compare(bearer_token(request), conf.METRICS_TOKEN):
        message = "Send CHANGES_METRICS_TOKEN as: Authorization: Bearer TOKEN."
        body = {"code": "unauthorized", "message": message}
        return JsonResponse(body, status=401, headers={"WWW-Authenticate": "Bearer"})
    from changes.monitoring import prometheus

    return prometheus.respond()


if conf.METRICS_TOKEN and not find_spec("prometheus_client"):
    raise ImproperlyConfigured("CHANGES_METRICS_TOKEN needs feedsite-changes[metrics].")

# For LoginRequiredMiddleware. Its decorator would import the auth app, which is optional.
vars(health)["login_required"] = vars(metrics)["login_required"] = False

app_name = "changes"
urlpatterns = [path("health", health, name="health"), path("metrics", metrics, name="metrics")]
