import time

from django.conf import settings
from django.http import HttpResponse
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from changes.utils.tokens import bearer_token
from changes.views import parameters
from feedsite.directory import publishing
from feedsite.directory.actions import bindings, organizations
from feedsite.directory.api import signing
from feedsite.directory.models import Binding
from feedsite.directory.presenting import for_operators, public_binding
from feedsite.trust import formats

ASSERTION_SECONDS = 300
FORMATS = {
    "spiffe": (formats.canonical, "application/json"),
    "jwks": (formats.as_jwks, "application/json"),
    "pem": (formats.as_pem, "application/x-pem-file"),
}


class Resolve(APIView):
    throttle_scope = "resolves"

    def get(self, request: Request) -> Response:
        if not (name := parameters.parse(request, ["trust_domain"]).get("trust_domain")):
            raise parameters.invalid("The parameter trust_domain is required.")
        epoch = publishing.current_epoch()
        binding = publishing.resolve(name, epoch)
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


class Bundle(APIView):
    throttle_scope = "resolves"

    def get(self, request: Request, name: str) -> HttpResponse:
        given = parameters.parse(request, ["format", "include"])
        if (format := given.get("format", "spiffe")) not in FORMATS:
            raise parameters.invalid(f"The parameter format must be one of {', '.join(FORMATS)}.")
        if given.get("include", "wit") != "wit":
            raise parameters.invalid("The parameter include must be wit.")
        epoch = publishing.current_epoch()
        # One that is not active is no error, on which SPIRE would keep the bundle that it has.
        binding = publishing.latest(name, epoch)
        bundle = publishing.served_bundle(binding, epoch, with_wit="include" in given)
        render, content_type = FORMATS[format]
        return HttpResponse(render(bundle), content_type=content_type)


class SetBundle(APIView):
    @property
    def throttle_scope(self) -> str:
        return "bundles" if self.request.method == "POST" else "reads"

    def perform_authentication(self, request: Request) -> None:
        if request.method == "POST":
            request.user = organizations.authenticate(bearer_token(request)).pk  # type: ignore[assignment]

    def post(self, request: Request, id: str) -> Response:
        parameters.parse(request, ())
        # The body as it is, whatever its Content-Type: curl calls a file a form.
        binding = bindings.set_own_bundle(bearer_token(request), id, request.body)
        return Response(for_operators(binding))


class KeySet(APIView):
    def get(self, request: Request) -> Response:
        keys = signing.key_set(publishing.current_epoch())
        return Response(keys, headers={"Cache-Control": "public, max-age=60"})
