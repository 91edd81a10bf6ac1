"""An audit finds what no trigger has seen, in the background."""

import io
import threading
from contextlib import nullcontext
from contextvars import ContextVar
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db.models import F

from changes import claims, install
from changes.feeds import Change
from changes.guard import untracked
from changes.log import audits, numbering, repairs, verification
from changes.models import Audit, Epoch
from changes.utils.times import HOUR
from tests.changes.holding import held, later
from tests.changes.reading import Reader, verify
from tests.shop.models import Tag
from tests.support.waiting import in_thread


class Tags:
    """A feed whose function also reads `outside`, as it might a setting or the date."""

    def __init__(self, declare, count=5, **options):
        self.outside, self.calls = {"url": "signed at 1"}, []
        self.ids = [Tag.objects.create(name=n).pk for n in range(count)]
        self.feed = declare(Tag, self.describe, snapshot=True, **options)
        self.reader = Reader(self.feed).skip()

    def describe(self, tag, change):
        self.calls.append(tag.pk)
        return Change(change, {"id": tag.pk, "name": tag.name, "url": self.outside["url"]})

    def audit(self, size=2):
        while audits.step(self.feed, size):
            pass
        return audits.status_of(self.feed).last


def test_it_corrects_readers_and_names_the_keys_that_differed(declare):
    tags = Tags(declare)
    assert (tags.audit().corrected, tags.reader.news()) == (0, [])
    tags.outside["url"] = "signed at 2"
    assert len(verify()) == 5
    last = tags.audit()
    assert (last.compared, last.corrected, last.keys) == (5, 5, ["url"])
    assert (tags.reader.told("url"), verify()) == ([("updated", "signed at 2")] * 5, [])


def test_it_finds_rows_that_came_and_went_unseen(declare):
    tags = Tags(declare)
    with untracked():
        Tag.objects.filter(pk=tags.ids[0]).update(id=F("id") + 100)
    assert tags.audit().corrected == 2
    assert tags.reader.told("id") == [("created", tags.ids[0] + 100), ("deleted", tags.ids[0])]


def test_a_write_that_waits_for_its_event_is_no_correction(declare):
    tags = Tags(declare)
    Tag.objects.update(name="written")
    assert (tags.audit().corrected, tags.reader.told("name")) == (0, [("updated", "written")] * 5)


def test_it_goes_on_where_it_was(declare):
    tags = Tags(declare)
    audits.step(tags.feed, 2)
    tags.calls.clear()
    assert (audits.status_of(tags.feed).current.compared, audits.due()) == (2, [tags.feed])
    assert (tags.audit().compared, sorted(set(tags.calls))) == (5, tags.ids[2:])


def test_prune_runs_one_where_there_is_no_upkeep(declare):
    tags = Tags(declare, count=1)
    tags.outside["url"] = "other"
    call_command("prune", stdout=io.StringIO())
    assert (tags.reader.told("url"), audits.due()) == ([("updated", "other")], [])


def test_a_request_during_an_audit_gets_another(declare):
    tags = Tags(declare)
    audits.step(tags.feed, 2), Audit.request(tags.feed.name), tags.audit()
    assert audits.due() == [tags.feed]


@pytest.mark.parametrize(
    ("options", "hours"), [({}, 24), ({"audit": timedelta(hours=2)}, 2), ({"audit": None}, None)]
)
def test_one_is_due_after_each_migrate_and_then_at_intervals(declare, options, hours):
    tags, due_after = Tags(declare, **options), None
    tags.audit()
    for hour in range(1, 30):
        Audit.objects.update(ended_at=F("ended_at") - HOUR)
        due_after = due_after or (hour if audits.due() else None)
    assert due_after == hours
    tags.audit(), tags.calls.clear(), install.after_migrate("default")
    assert (audits.due(), tags.calls) == ([tags.feed], [])


def test_a_failing_function_costs_no_record(declare):
    tags = Tags(declare, count=2)
    del tags.outside["url"]
    tags.audit(), later(tags.feed, 120), tags.audit(), later(tags.feed, 120)
    assert (tags.reader.news(), len(held()), Epoch.objects.count()) == ([], 2, 1)


@pytest.mark.django_db(transaction=True)
def test_one_process_at_a_time_works_and_pauses_ten_times_as_long(declare, monkeypatch):
    tags, clock, look_at = Tags(declare), [0.0], repairs.look_at

    class Stop(threading.Event):
        def wait(self, seconds):
            clock[0] += seconds

    def for_a_second(*arguments):
        clock[0] += 1
        looks.append(clock[0])
        return look_at(*arguments)

    looks = []
    monkeypatch.setattr(repairs, "look_at", for_a_second)
    monkeypatch.setattr(audits, "time", type("Time", (), {"monotonic": lambda: clock[0]}))
    with claims.claimed("audit", audits.CLAIM, numbering.TIMEOUT):
        in_thread(audits.run, Stop()).result()
    assert looks == []
    clock[0] = 0
    audits.run(Stop())
    assert (looks, audits.status_of(tags.feed).last.compared) == ([1, 12, 23, 34], 5)


@pytest.mark.django_db(transaction=True)
def test_verify_feed_raises_no_false_alarm_under_writes(declare, monkeypatch):
    tags, findings, number_all = Tags(declare), verification.findings, numbering.number_all

    def write(name):
        Tag.objects.update(name=name), Tag.objects.create(), Tag.objects.earliest("pk").delete()

    def then_write(*arguments):
        number_all(*arguments), write("waits in the outbox")

    def after_others_have_written(source, advance):
        in_thread(lambda: (write("numbered meanwhile"), number_all(tags.feed))).result()
        return findings(source, advance)

    monkeypatch.setattr(numbering, "number_all", then_write)
    monkeypatch.setattr(verification, "findings", after_others_have_written)
    assert verify() == []


def test_the_engine_loads_and_describes_inside_around(declare):
    tenant = ContextVar("tenant")

    class AllTenants:
        def __enter__(self):
            self.token = tenant.set("all")

        def __exit__(self, *error):
            tenant.reset(self.token)

    def describe(tag, change):
        return Change(change, {"id": tag.pk, "tenant": tenant.get()})

    Tag.objects.create()
    reader = Reader(declare(Tag, describe, snapshot=True, around=AllTenants, in_transaction=True))
    Tag.objects.create().delete(), Tag.objects.update(name="other")
    assert ({it for _, it in reader.told("tenant")}, len(reader.seen), verify()) == ({"all"}, 4, [])
    assert tenant.get(None) is None


@pytest.mark.parametrize(
    "options", [{"audit": 3600}, {"audit": timedelta(0)}, {"around": nullcontext()}]
)
def test_a_wrong_option_is_refused(declare, options):
    with pytest.raises(ImproperlyConfigured, match=f"The {next(iter(options))} of"):
        Tags(declare, **options)
