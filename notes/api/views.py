from typing import Any

from django.conf import settings
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from changes.errors import Refusal
from changes.utils.tokens import bearer_token
from changes.views import parameters
from notes import accounts, actions, finding
from notes.api import inputs, listing
from notes.models import Account, Note
from notes.paths import absolute
from notes.presenting import show_note, show_report, show_withdrawal
from notes.utils.keys import unauthorized

MAX_IDEMPOTENCY_KEY = 255


class WriteView(APIView):
    """POST needs a publishing key. Other methods ignore one, even a bad one."""

    write_scope = "reads"
    account: Account

    @property
    def throttle_scope(self) -> str:
        return self.write_scope if self.request.method == "POST" else "reads"

    def perform_authentication(self, request: Request) -> None:
        if request.method == "POST":
            if not (key := bearer_token(request)):
                raise unauthorized("Send your publishing key: Authorization: Bearer KEY.")
            self.account = request.user = accounts.authenticate(key)  # type: ignore[assignment]
            parameters.parse(request, ())

    def idempotency_key(self) -> str:
        key: str | None = self.request.META.get("HTTP_IDEMPOTENCY_KEY")
        if key is not None and not 1 <= len(key) <= MAX_IDEMPOTENCY_KEY:
            message = f"Idempotency-Key must be 1 to {MAX_IDEMPOTENCY_KEY} characters long."
            raise Refusal(message, code="bad_request")
        return key or ""


class Register(APIView):
    throttle_scope = "registrations"

    def post(self, request: Request) -> Response:
        if not settings.NOTES_OPEN_REGISTRATION:
            message = "Registration is closed. Ask this node's operator for an account."
            raise Refusal(message, code="registration_closed", status=403)
        parameters.parse(request, ())
        label = inputs.validate(inputs.RegistrationInput, request.data).get("label")
        account, key = accounts.register(label or "")
        return Response({"actor_id": account.uid, "label": account.label, "key": key}, status=201)


class AccountKey(WriteView):
    def post(self, request: Request) -> Response:
        key = accounts.replace_key(self.account, bearer_token(request))
        return Response({"actor_id": self.account.uid, "label": self.account.label, "key": key})


class Notes(WriteView):
    write_scope = "notes"
    text_field = "body"

    def get(self, request: Request) -> Response:
        return Response(listing.notes(parameters.parse(request, listing.NOTE_PARAMS)))

    def post(self, request: Request) -> Response:
        fields = inputs.validate(inputs.NoteInput, request.data)
        note = actions.publish(self.account, idempotency_key=self.idempotency_key(), **fields)
        return created({**show_note(note), "thread_url": absolute(f"/changes?thread={note.uid}")})


class OneNote(APIView):
    def get(self, request: Request, id: str) -> Response:
        note = finding.find_note(id, Note.objects.select_related("account"))
        if note.is_withdrawn:
            raise finding.withdrawn(note)
        return Response(show_note(note))


class Reports(WriteView):
    write_scope = "reports"

    def get(self, request: Request, id: str) -> Response:
        return Response(listing.reports(id, parameters.parse(request, listing.REPORT_PARAMS)))

    def post(self, request: Request, id: str) -> Response:
        fields = inputs.validate(inputs.ReportInput, request.data)
        report = actions.report(self.account, id, idempotency_key=self.idempotency_key(), **fields)
        return created(show_report(report))


class OneReport(APIView):
    def get(self, request: Request, id: str) -> Response:
        return Response(show_report(finding.find_report(id)))


class Withdraw(WriteView):
    def post(self, request: Request, id: str) -> Response:
        return Response(show_withdrawal(actions.withdraw(id, author=self.account)))


def created(record: dict[str, Any]) -> Response:
    return Response(record, status=201, headers={"Location": record["url"]})
