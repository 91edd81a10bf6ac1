"""Two versions of a project's code take turns at one database, in any order."""

import importlib.util
from contextlib import contextmanager
from functools import partial

import pytest
from django.core.management import CommandError, call_command
from django.db import transaction
from django.db.models import F

from changes import install, scheduler
from changes.feeds import Change, declared
from changes.guard import untracked
from changes.install import reconciliation, table_check
from changes.log import due_work, numbering, reading, retries
from changes.models import Epoch, Fingerprint, Head, OutboxRow, Rewrite
from changes.pipeline.deploys import Outdated
from changes.tracking import announce
from changes.utils.code_digest import code_digest
from changes.utils.times import SECOND
from tests.changes.reading import Reader, verify
from tests.shop.models import Tag
from tests.support.waiting import eventually

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def no_thread_outlives_its_code(monkeypatch):
    monkeypatch.setattr(reading, "RETRY_SECONDS", 30)
    monkeypatch.setattr(due_work, "PAUSE_SECONDS", 0)


def old(tag, change):
    return Change(change, {"id": tag.pk, "name": tag.name})


def new(tag, change):
    return None if tag.name == "secret" else Change(change, {"id": tag.pk, "name": tag.name})


class Fleet:
    def __init__(self, declare, **options):
        self.feed, self.options = declare(Tag, old, snapshot=True, **options), options
        self.secret, self.plain = (Tag.objects.create(name=name) for name in ("secret", "plain"))
        self.reader = Reader(self.feed).skip()

    @contextmanager
    def running(self, function, **options):
        self.feed.sources = []
        self.feed.track(Tag, **self.options | options)(function)
        declared.send(type(self.feed), source=self.feed.sources[0])
        yield

    def shown(self):
        return sorted(data["name"] for data in self.reader.skip().copy.values())

    def upkeep(self):
        due_work.run(self.feed), table_check.heal()


def wait(seconds):
    Head.objects.update(yield_at=F("yield_at") - seconds * SECOND)


def migrate():
    install.after_migrate("default")


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("options", [{}, {"fields": ["name"]}], ids=["function", "declaration"])
def test_once_migrate_has_run_older_code_describes_no_write(declare, options, in_transaction):
    fleet = Fleet(declare, in_transaction=in_transaction)
    with fleet.running(new, **options):
        migrate()
        assert fleet.shown() == ["plain"]
    with fleet.running(old):
        fleet.plain.name = "secret"
        fleet.secret.save(), fleet.plain.save(), fleet.upkeep()
        with pytest.raises(Outdated, match="migrate"):
            numbering.number(fleet.feed)
        page = reading.read(fleet.feed, fleet.reader.cursor, limit=5)
        assert (page.events, page.has_more) == ([], True)
        assert "this code cannot check its records" in verify()[-1]
        with pytest.raises(CommandError, match="cannot repair"):
            call_command("verify_feed", "--repair")
    with fleet.running(new, **options):
        assert (fleet.reader.told("name"), verify()) == ([("deleted", "plain")], [])
    with fleet.running(old):
        migrate()
        assert fleet.shown() == ["secret", "secret"]
    assert Epoch.objects.count() == 1


def test_older_code_does_not_put_its_triggers_back_during_a_migrate(declare, monkeypatch):
    fleet, reconcile = Fleet(declare), reconciliation.reconcile

    def after_an_older_upkeep():
        with fleet.running(old):
            table_check.heal()
        with fleet.running(new, fields=["name"]):
            reconcile()

    monkeypatch.setattr(reconciliation, "reconcile", after_an_older_upkeep)
    with fleet.running(new, fields=["name"]):
        migrate()
        assert verify() == []


def test_verify_feed_compares_records_that_may_have_drifted(declare):
    tag = Tag.objects.create(name="plain")
    declare(Tag, old)
    with untracked():
        Tag.objects.update(name="other")
    assert verify() == []
    for stored in Fingerprint.objects.all():
        stored.value["columns"] = []
        stored.save()
    [problem] = verify()
    assert f"shop.tag {tag.pk} differs" in problem


def test_a_job_that_older_code_has_just_run_is_still_due(declare, settings, tmp_path):
    fleet, settings.CHANGES_STATE_DIR, claims = Fleet(declare), tmp_path, []
    for function in (old, old, new, new):
        with fleet.running(function):
            claims.append(scheduler._is_due("repair", 600))
    assert claims == [True, False, True, False]


def test_writes_that_signals_described_outlive_a_change_of_columns(declare):
    fleet = Fleet(declare, in_transaction=True)
    for name in ("a", "b", "secret"):
        Tag(fleet.plain.pk, name).save()
    Tag.objects.create(name="x").delete()
    OutboxRow.objects.update(schema_hash="other")
    with fleet.running(new):
        fleet.upkeep()
        names = [name for _, name in fleet.reader.told("name")]
        assert (names[:5], fleet.shown()) == (["a", "b", "secret", "x", "x"], [])


@pytest.mark.parametrize("version", [1, 2])
def test_what_older_code_announces_after_a_takeover_is_described_again(declare, version):
    fleet = Fleet(declare)
    with fleet.running(new):
        migrate(), fleet.shown()
    with fleet.running(old), transaction.atomic():
        announce([fleet.secret, fleet.plain], "updated")
    with fleet.running(new, version=version):
        assert fleet.reader.told("name") == [("updated", "plain")]


def test_with_no_upkeep_a_readers_process_repairs(declare, monkeypatch):
    monkeypatch.setattr(due_work, "REPAIR_SECONDS", 0)
    fleet = Fleet(declare)
    with fleet.running(new):
        fleet.plain.save(), numbering.number(fleet.feed)
        eventually(lambda: fleet.shown() == ["plain"])


def test_code_that_is_busy_with_retries_still_shows_itself(declare, monkeypatch):
    fleet, challenges = Fleet(declare), []

    def retry(*arguments, **options):
        challenges.append(Head.objects.get(feed=fleet.feed.name).yield_at)
        Head.objects.update(yield_at=1)
        return len(challenges) < 3

    monkeypatch.setattr(retries, "retry_some", retry)
    due_work.run(fleet.feed)
    assert challenges == [None] * 3


def test_a_new_declaration_waits_for_its_migrate(declare):
    fleet = Fleet(declare)
    with fleet.running(new, fields=["name"]):
        fleet.secret.save(), fleet.upkeep(), wait(3600), fleet.upkeep()
        with pytest.raises(Outdated, match="another declaration"):
            numbering.number(fleet.feed)
    with fleet.running(old):
        assert fleet.reader.told("name") == [("updated", "secret")]


@pytest.mark.parametrize("has_backlog", [False, True])
def test_a_changed_function_brings_readers_level_with_no_command(declare, has_backlog):
    fleet = Fleet(declare)
    with fleet.running(new):
        if has_backlog:
            fleet.plain.save(), numbering.number(fleet.feed)
        else:
            fleet.reader.news()
    with fleet.running(old):
        # Its repair would find nothing, and clear the note.
        table_check.heal()
    with fleet.running(new):
        assert "its function now hides it" in verify()[0]
        table_check.heal()
        assert (fleet.shown(), verify(), Rewrite.objects.count()) == (["plain"], [], 0)


def test_earlier_code_takes_over_when_the_newer_has_gone_and_gives_way_if_it_returns(declare):
    fleet = Fleet(declare)
    with fleet.running(new):
        fleet.upkeep()
    for is_alive in (True, False):
        with fleet.running(old):
            fleet.upkeep(), wait(35), fleet.upkeep()
            assert fleet.shown() == ["plain"]
        if is_alive:
            with fleet.running(new):
                fleet.reader.news()
    with fleet.running(old):
        wait(25), fleet.upkeep()
        assert fleet.shown() == ["plain", "secret"]
    with fleet.running(new):
        fleet.upkeep()
        assert fleet.shown() == ["plain"]


def test_a_roll_out_may_begin_long_after_its_migrate(declare):
    fleet = Fleet(declare)
    with fleet.running(new):
        migrate()
    with fleet.running(old):
        for seconds, shown in [(550, ["plain"]), (50, ["plain", "secret"])]:
            fleet.upkeep(), wait(seconds), fleet.upkeep()
            assert fleet.shown() == shown


def test_a_version_stands_for_a_change_that_the_text_does_not_show(declare):
    fleet, chosen = Fleet(declare), [old]

    def indirect(tag, change):
        return chosen[0](tag, change)

    with fleet.running(indirect):
        fleet.upkeep()
        assert fleet.reader.news() == []
    chosen[0] = new
    for version, shown in [(1, ["plain", "secret"]), (2, ["plain"])]:
        with fleet.running(indirect, version=version):
            fleet.upkeep()
            assert fleet.shown() == shown


def test_a_changed_function_starts_no_epoch_in_a_feed_that_cannot_be_repaired(declare):
    pruned = declare(Tag, old, append_only=True)
    fleet = Fleet(declare)
    Head.objects.filter(feed=pruned.name).update(pruned=1)
    pruned.sources = []
    pruned.track(Tag, append_only=True)(new)
    with fleet.running(new):
        migrate()
    assert Epoch.objects.count() == 1


TEXT = '''
LIMIT = 5
UNUSED = 1
def helper(it):
    return it > LIMIT
NAMES = set()
if NAMES is not None:
    NAMES.add("a")
def unwrapped(function):
    return lambda record, change: function(record, change)
@unwrapped
def describe(record, change):
    """A docstring."""
    return helper(record), NAMES
short = lambda record, change: LIMIT
class Callable:
    def __call__(self, record, change):
        return LIMIT
'''


@pytest.mark.parametrize(
    ("before", "after", "differs"),
    [
        ("A docstring.", "Another.", False),
        ("helper(record)", "helper(\n  record,  # Why.\n)", False),
        ("UNUSED = 1", "\n\nUNUSED = 2", False),
        ("helper(record)", "helper(change)", True),
        ("it > LIMIT", "it >= LIMIT", True),
        ('add("a")', 'add("b")', True),
        ("LIMIT = 5", "LIMIT = 0", True),
    ],
)
def test_a_functions_digest_follows_its_meaning(tmp_path, before, after, differs):
    def digests(name, text):
        (path := tmp_path / name).write_text(text)
        spec = importlib.util.spec_from_file_location("feeds", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return [*map(code_digest, (partial(module.describe), module.short, module.Callable()))]

    ours, theirs = digests("a.py", TEXT), digests("b.py", TEXT.replace(before, after))
    is_limit = before == "LIMIT = 5"
    assert [a != b for a, b in zip(ours, theirs, strict=True)] == [differs, is_limit, is_limit]


def test_a_callable_with_no_text_has_a_digest():
    assert code_digest(Change) == code_digest(max) != code_digest(old)
