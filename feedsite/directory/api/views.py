import time

from django.conf import settings
from django.db.models import Case, When
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from changes.conf import conf
from changes.errors import Refusal
from changes.recovery import epochs
from changes.views import parameters
from feedsite.directory.api import signing
from feedsite.directory.feeds import feed
from feedsite.directory.models import Binding
from feedsite.directory.presenting import public_binding
from feedsite.directory.spiffe import names

ASSERTION_SECONDS = 300


class Resolve(APIView):
    throttle_scope = "resolves"

    def get(self, request: Request) -> Response:
        if not (name := parameters.parse(request, ["trust_domain"]).get("trust_domain")):
            raise parameters.invalid("The parameter trust_domain is required.")
        epoch = epochs.current(feed.name)
        published = Binding.objects.filter(trust_domain=names.normalize(name), version__gt=0)
        if not (epoch.serves_test_events and conf.SERVE_TEST_EVENTS):
            published = published.filter(is_test=False)
        active_first = Case(When(state=Binding.State.ACTIVE, then=0), default=1)
        if (binding := published.order_by(active_first, "-turn").first()) is None:
            raise Refusal("No binding is published for this name.", code="not_found", status=404)

        now = int(time.time())
        claims = {
            "iss": settings.FEEDSITE_URL,
            "sub": binding.trust_domain,
            "iat": now,
            "exp": now + ASSERTION_SECONDS,
            "epoch": epoch.token,
            "verified_by": binding.verified_by,
            **public_binding(binding),
        }
        bundle = binding.bundle if binding.state == Binding.State.ACTIVE else None
        return Response({"assertion": signing.sign(claims, epoch), "bundle": bundle})


class KeySet(APIView):
    def get(self, request: Request) -> Response:
        keys = signing.key_set(epochs.current(feed.name))
        return Response(keys, headers={"Cache-Control": "public, max-age=60"})
