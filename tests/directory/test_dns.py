from datetime import timedelta

import pytest
from django.utils import timezone

from changes.errors import Refusal
from feedsite.directory.actions import claims, history, rechecks
from tests.directory.making import active, assertion, head, organization, published, state, verified
from tests.support.waiting import eventually, in_thread

pytestmark = pytest.mark.django_db


@pytest.fixture
def claim(zone):
    return claims.claim(organization(), "example.com")


@pytest.fixture
def days_pass(monkeypatch):
    def advance(days):
        later = timezone.now() + timedelta(days=days)
        monkeypatch.setattr(timezone, "now", lambda: later)

    return advance


def test_split_strings_among_other_records(zone, claim):
    split = f'"{claim.txt_value[:10]}" "{claim.txt_value[10:]}"'
    zone.records[claim.txt_name] = ("TXT", '"v=spf1 -all"', '"\\255"', split)
    assert claims.verify(claim.pk).verified_by == "dns"


@pytest.mark.parametrize("follows", [True, False])
def test_an_alias_is_followed_whether_or_not_the_resolver_does(zone, claim, follows):
    zone.follows_aliases = follows
    zone.records[claim.txt_name] = ("CNAME", "tokens.example.net.")
    zone.records["tokens.example.net"] = ("TXT", claim.txt_value)
    assert claims.verify(claim.pk).state == "verified"


def test_a_loop_of_aliases_ends(zone, claim):
    zone.follows_aliases = False
    zone.records = {claim.txt_name: ("CNAME", "a.test."), "a.test": ("CNAME", f"{claim.txt_name}.")}
    with pytest.raises(Refusal, match="too many CNAME"):
        claims.verify(claim.pk)


def test_a_token_proves_only_its_own_claim(zone, claim):
    assert len(claim.txt_value.removeprefix("feedsite-")) * 4 >= 128
    zone.publish(claims.claim(claim.organization_id, "example.com"))
    with pytest.raises(Refusal, match="has no TXT record"):
        claims.verify(claim.pk)
    assert state(claim) == "pending"


def test_a_claim_lapses_after_seven_days_of_absence_and_can_be_verified_again(
    zone, claim, days_pass
):
    zone.publish(claim)
    binding = active(claims.verify(claim.pk))
    by_operator, cursor = verified("example.org"), head()
    zone.records.clear()
    rechecks.recheck()
    days_pass(6.9)
    assert rechecks.recheck()["absent"] == [claim.pk]
    days_pass(0.2)
    assert rechecks.recheck()["lapsed"] == [claim.pk]
    assert (state(binding), state(by_operator)) == ("suspended", "verified")
    assert published(cursor) == [
        ("claim.lapsed", claim.domain),
        ("binding.suspended", claim.domain),
    ]
    zone.publish(claim)
    assert claims.verify(claim.pk).absent_since is None


def test_a_failure_is_not_absence_and_a_return_resets_the_count(zone, claim, days_pass):
    zone.publish(claim)
    claims.verify(claim.pk)
    zone.records[claim.txt_name] = ()
    assert rechecks.recheck()["absent"] == [claim.pk]
    days_pass(8)
    zone.failing = True
    assert rechecks.recheck()["failed"] == [claim.pk]
    zone.failing = False
    zone.publish(claim)
    rechecks.recheck()
    zone.records.clear()
    assert rechecks.recheck()["absent"] == [claim.pk]


def test_an_assertion_says_how_the_name_is_proved_now(zone, claim):
    active(verified("example.com", claim.organization_id))
    assert assertion("example.com")["verified_by"] == "operator"
    zone.publish(claim)
    claims.verify(claim.pk)
    assert assertion("example.com")["verified_by"] == "dns"


@pytest.mark.django_db(transaction=True)
def test_racing_workers_recheck_each_due_claim_once(zone, days_pass):
    made = [claims.claim(organization(), f"n{n}.example.com") for n in range(5)]
    for claim in made:
        zone.publish(claim)
        claims.verify(claim.pk)
    zone.queries.clear()
    rechecks.recheck_due()
    assert zone.queries == []
    days_pass(1)
    for worker in [in_thread(rechecks.recheck_due) for _ in range(6)]:
        worker.result()
    assert sorted(zone.queries) == [claim.txt_name for claim in made]


def test_serve_rechecks_by_itself(zone, make_node):
    node = make_node(FEEDSITE_DNS_RESOLVER=f"127.0.0.1:{zone.port}")
    claim = node.directory("claim", node.directory("add-org", "One")["id"], "example.com")
    zone.records[claim["txt_name"]] = ("TXT", claim["txt_value"])
    node.directory("verify", claim["id"])
    zone.records.clear()
    past = "'2001-01-01 00:00:00'"
    node.sql(f"UPDATE directory_claim SET recheck_at = {past}, absent_since = {past}")
    node.start("--workers", 2)
    eventually(lambda: "claim.lapsed" in node.get("/v1/changes").text)
    assert zone.queries == [claim["txt_name"]] * 2


def test_a_referral_is_a_failure_not_absence(zone, claim):
    zone.publish(claim), claims.verify(claim.pk)
    zone.records, zone.refers = {}, True
    assert rechecks.recheck()["failed"] == [claim.pk]


def test_an_operators_word_gives_way_to_dns_in_place(zone):
    claim = verified("example.com")
    binding = active(claims.delegate(claim.pk, "a.example.com", organization()))
    zone.publish(claim), claims.verify(claim.pk)
    assert (state(binding), assertion("a.example.com")["verified_by"]) == ("active", "dns")
    assert rechecks.recheck()["present"] == [claim.pk]
    with pytest.raises(Refusal, match="it is verified"):
        claims.verify(claim.pk)


def test_a_lapse_and_its_cascade_are_in_the_history(zone, claim, days_pass):
    zone.publish(claim)
    binding = active(claims.verify(claim.pk))
    zone.records = {}
    for days in (0, 1, 7):
        days_pass(days), rechecks.recheck()
    told = [(entry.change, entry.by) for entry in history.of(claim)]
    assert told[2:] == [("TXT record absent", "recheck"), ("lapsed", "recheck")]
    last = history.of(binding).last()
    assert (last.change, last.by) == ("suspended", "recheck")
    assert f"{claim.pk}, on example.com, is lapsed" in last.reason
