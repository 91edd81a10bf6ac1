"""One related row that is part of more records than a batch holds."""

from collections import Counter

import pytest
from taggit.models import Tag as Label

from changes.log import driver, numbering, verification
from changes.models import Event, OutboxRow, Rewrite
from changes.pipeline import fan_out
from tests.changes import describing
from tests.changes.reading import Reader
from tests.shop.models import Agent, Customer, Issue

COUNT, SLICE = 14, 3


@pytest.fixture(params=[False, True], ids=["plain", "snapshot"])
def reader(request, declare, monkeypatch):
    monkeypatch.setattr(fan_out, "MOST_TOUCHED", 5)
    monkeypatch.setattr(fan_out, "SLICE", SLICE)
    monkeypatch.setattr(driver, "SECONDS", 60)
    busy, author = Agent.objects.create(name="busy"), Customer.objects.create()
    for _ in range(COUNT):
        issue = Issue.objects.create(agent=busy)
        issue.labels.add("common")
        issue.comments.create(author=author)
    Issue.objects.create(agent=Agent.objects.create(name="idle"), title="other")
    feed = declare(Issue, describing.issue, snapshot=request.param, **describing.ISSUE)
    return Reader(feed).skip()


def batch(reader):
    """The number of events that one batch gives."""
    before = Event.objects.count()
    numbering.number(reader.feed)
    return Event.objects.count() - before


def is_level(reader):
    stored = {it.pk: describing.issue(it, "created").data for it in Issue.objects.all()}
    return reader.skip().copy == stored and not Rewrite.objects.exists()


@pytest.mark.parametrize(
    "write",
    [
        lambda: Agent.objects.filter(name="busy").update(name="new"),
        lambda: Label.objects.update(name="new"),
        lambda: Customer.objects.update(name="new"),
    ],
    ids=["foreign key", "tag", "generic"],
)
def test_it_is_one_outbox_row_throughout_and_goes_in_slices(reader, write):
    write()
    assert len(verification._pending_rows(reader.feed.sources[0])) == COUNT
    sizes = []
    while rows := OutboxRow.objects.count():
        assert rows == 1
        sizes.append(batch(reader))
    assert (max(sizes), sum(sizes)) == (SLICE, COUNT)
    assert is_level(reader)


def test_other_records_events_do_not_wait_for_it(reader):
    Agent.objects.update(name="both")
    assert batch(reader) == 1
    batch(reader)
    Issue.objects.filter(title="other").update(title="urgent")
    assert batch(reader) == SLICE + 1
    assert reader.told("title").index(("updated", "urgent")) == 1 + 2 * SLICE
    assert is_level(reader)


def test_a_row_that_keeps_changing_piles_up_no_work_and_starves_no_record(reader):
    before = Counter(Event.objects.values_list("record_id", flat=True))
    for turn in range(7):
        Agent.objects.filter(name__startswith="busy").update(name=f"busy {turn}")
        batch(reader)
        assert OutboxRow.objects.count() <= 3
    assert len(Counter(Event.objects.values_list("record_id", flat=True)) - before) == COUNT
    assert is_level(reader)


def test_records_that_come_go_and_move_meanwhile_end_up_right(reader):
    Agent.objects.filter(name="busy").update(name="new")
    batch(reader), batch(reader)
    first, *_, last, other = Issue.objects.order_by("pk")
    Issue.objects.filter(pk=other.pk).update(agent=first.agent)
    Issue.objects.filter(pk=last.pk).update(id=-1)
    first.delete()
    assert is_level(reader)


def test_batches_that_run_out_of_time_lose_none_of_it(reader, monkeypatch):
    monkeypatch.setattr(driver, "SECONDS", -1)
    Agent.objects.update(name="new")
    Label.objects.update(name="new")
    assert is_level(reader)


def test_a_backup_that_drops_its_place_asks_for_a_repair(reader):
    Label.objects.update(name="new")
    batch(reader)
    OutboxRow.objects.update(new_image="")
    batch(reader)
    assert Rewrite.objects.exists()
