import base64
import re
import string

import pytest

from changes.feeds import Change
from changes.log import cursors, numbering
from changes.log.cursors import Cursor
from changes.models import Epoch
from changes.recovery import epochs
from feedsite.directory.actions import bindings, claims
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.feeds import feed
from tests.directory.making import active, bundle, head, organization, published, verified
from tests.support import events
from tests.support.api import get, ok, read_all, refused

pytestmark = pytest.mark.django_db

PATH = "/v1/changes"


def append(count, audience="public"):
    change = Change("claim.verified", subject={"domain": "example.com"}, audience=audience)
    events.append(feed.sources[0], [("clm_x", change)] * count)


def encoded(text):
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def test_the_envelope_and_its_events():
    claim = verified("example.com")
    binding = active(claim, "agents.example.com")
    bindings.suspend(binding.pk)
    response = get(PATH)
    page = ok(response)
    assert response["Cache-Control"] == "public, max-age=10"
    assert list(page) == ["events", "next_cursor", "has_more"]
    for event in page["events"]:
        assert list(event) == ["id", "event_type", "at", "subject", "data"]
        assert re.fullmatch("evt_[0-9a-hjkmnp-tv-z]{26}", event["id"])
        assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", event["at"])
    owner = {"organization_id": claim.organization_id}
    bound = {"binding_id": binding.pk, **owner}
    assert [(event["subject"], event["data"]) for event in page["events"]] == [
        ({"domain": "example.com"}, {"claim_id": claim.pk, **owner, "state": "verified"}),
        (
            {"trust_domain": "agents.example.com"},
            bound
            | {"state": "active", "binding_version": 1, "bundle_sha256": binding.bundle_sha256},
        ),
        (
            {"trust_domain": "agents.example.com"},
            bound | {"state": "suspended", "binding_version": 2},
        ),
    ]


def test_pending_records_are_never_published_nor_their_cancellation():
    org = organization()
    revoke(claims.claim(org, "example.com").pk)
    revoke(bindings.set_bundle(bindings.bind(org, "example.com", bundle()).pk, bundle()).pk)
    assert published() == []


def test_test_bindings_are_published_in_a_test_environment_under_a_new_epoch(settings):
    active(verified("example.com"), test=True)
    cursor = head()
    assert len(published()) == 1
    settings.CHANGES_SERVE_TEST_EVENTS = True
    epochs.serve_test_events(True)
    refused(get(PATH, cursor=cursor), 410, "cursor_expired")
    assert published()[1] == ("binding.activated", "example.com")


def test_limit_defaults_to_100_and_stops_at_500():
    append(501)
    assert [len(ok(get(PATH, **p))["events"]) for p in ({}, {"limit": 500})] == [100, 500]
    refused(get(PATH, limit=501), 400, "invalid_parameter")


@pytest.mark.parametrize(
    "query", ["limit=1&limit=1", "cursor={0}&cursor={0}", "cursor=", "since=now"]
)
def test_parameters_are_given_once_and_known(query):
    assert get(f"{PATH}?{query.format(head())}").status_code == 400


def test_an_empty_page_returns_the_same_cursor():
    append(1)
    assert ok(get(PATH, cursor=head())) == {"events": [], "next_cursor": head(), "has_more": False}


def test_every_call_through_hidden_rows_is_bounded_and_advances():
    append(20_000, "private")
    append(1)
    numbering.number_all(feed)
    params, seen = {"limit": 500}, set()
    for _ in range(40):
        page = ok(get(PATH, **params))
        assert (page["events"], page["has_more"]) == ([], True)
        seen.add(params.setdefault("cursor", ""))
        params["cursor"] = page["next_cursor"]
    last = ok(get(PATH, **params))
    assert (len(seen), len(last["events"]), last["has_more"]) == (40, 1, False)


def test_the_cursor_is_epoch_and_position_in_base64url():
    append(1)
    text = base64.urlsafe_b64decode(head() + "==").decode()
    assert re.fullmatch(rf"e{Epoch.objects.get().token}\.s[1-9]\d*", text)
    assert re.fullmatch("[0-9a-f]{16}", Epoch.objects.get().token)


def test_only_the_canonical_text_is_a_cursor():
    token = Epoch.objects.get().token
    good = encoded(f"e{token}.s0")
    ok(get(PATH, cursor=good))
    spare_bits = good[:-1] + chr(ord(good[-1]) + 1)
    altered = [f"e{token}.s00", f"e{token}.s-1", f"e{token}.s0\n", f"eA{token[1:]}.s0"]
    too_long = f"e{token}.s{'1' * 54}"
    for bad in [f"{good}==", f" {good}", spare_bits, *map(encoded, [*altered, too_long]), "now"]:
        refused(get(PATH, cursor=bad), 400, "invalid_cursor")
    refused(get(PATH, cursor=read_all()[1]), 400, "invalid_cursor")
    refused(get(PATH, cursor=encoded(too_long[:-1])), 410, "cursor_expired", "past the head")


def test_a_changed_character_never_gives_a_page():
    append(300)
    cursor = ok(get(PATH, limit=150))["next_cursor"]
    alphabet = string.ascii_letters + string.digits + "-_+/=\0é"
    changed = {
        cursor[:at] + new + cursor[at + 1 :] for at in range(len(cursor)) for new in alphabet
    }
    assert {get(PATH, cursor=bad).status_code for bad in changed - {cursor}} == {400, 410}


def test_another_epoch_and_a_position_past_the_head_are_410_with_the_head_to_resume_from():
    append(1)
    at = cursors.decode(head())[0]
    causes = {
        "another epoch": Cursor("0" * 16, 0),
        "past the head": Cursor(at.epoch, at.position + 1),
    }
    for cause, cursor in causes.items():
        body = refused(get(PATH, cursor=cursors.encode(cursor)), 410, "cursor_expired", cause)
        assert list(body) == ["code", "message", "request_id", "resync", "next_cursor"]
        assert body["next_cursor"] == head()
        assert body["resync"].startswith("Re-resolve")


def test_sixty_requests_a_minute_and_a_separate_budget_for_resolving(limits):
    assert {get(PATH).status_code for _ in range(60)} == {200}
    refused(get(PATH), 429, "rate_limited")
    assert get("/v1/resolve", trust_domain="example.com").status_code == 404
