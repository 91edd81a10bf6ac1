"""What every destination promises."""

import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from django.db import connections

import feedsite.client
from changes.client import ClientError, Conflict, Record, Refused, Unavailable, http_pages
from tests.support.environment import ROOT, clean_environment
from tests.support.mirrors import board
from tests.support.services import Relay
from tests.support.sources import served
from tests.support.stores import OpenSearchStore, SetAside
from tests.support.waiting import eventually, free_port

built_in = pytest.mark.stores("sqlite", "postgresql", "opensearch", "model")
any_data = pytest.mark.stores("sqlite", "postgresql", "opensearch", "own")
on_a_server = pytest.mark.stores("postgresql", "opensearch")


def test_it_follows_each_change_and_a_new_worker_goes_on(source, store, mirror, worker):
    assert store.seen() == source.records
    source.put(1, "a:b/c ü'\"\\\t\n", text="\\N 'ü' \"\\\t\n😀")
    source.delete(0, 2, "never there")
    source.put(2)
    progress = worker().step()
    assert (len(progress.events), progress.has_more, progress.rebuild_reason) == (3, True, "")
    assert mirror.catch_up().cursor == "0.13"
    assert store.seen() == source.records
    source.delete(*(id for _, id in source.records))
    mirror.catch_up()
    before = mirror.load()
    assert (store.seen(), mirror.step().rebuild_reason, mirror.load()) == ({}, "", before)


@pytest.mark.parametrize("cause", ["epoch", "request"])
def test_readers_see_the_old_copy_until_the_new_one_is_whole(source, store, mirror, worker, cause):
    old = source.records
    if cause == "epoch":
        source.restore(*range(3, 11))
    else:
        mirror.rebuild()
    source.put(4, 20, 21)
    assert mirror.step().is_rebuilding
    source.delete(3, 6)
    source.put(5)
    while worker().step().has_more:
        assert store.seen() == old
    assert store.seen() == source.records


def test_an_epoch_in_a_rebuild_leaves_nothing_of_the_one_before(source, store, mirror):
    source.restore(*range(10, 20))
    mirror.step()
    source.restore(1, 2)
    mirror.catch_up()
    assert store.seen() == source.records


@pytest.mark.parametrize("fault", ["empty", "drop", "destroy", "restore"])
def test_a_lost_copy_is_noticed_while_the_feed_is_quiet(source, store, mirror, fault):
    if fault == "restore":
        store.back_up()
    source.delete(0, 1)
    source.put(5, 9)
    mirror.catch_up()
    getattr(store, fault)()
    assert store.seen() != source.records
    mirror.catch_up()
    assert store.seen() == source.records


@built_in
@pytest.mark.parametrize("change", [lambda it: it.put(0), lambda it: it.delete(0), None])
def test_a_copy_that_is_emptied_between_a_load_and_a_write(source, store, mirror, change):
    source.put(9)
    if change:
        change(source)
    source.before_read = lambda cursor: cursor == "0.7" and store.empty()
    mirror.catch_up(), mirror.catch_up()
    assert store.seen() == source.records


@pytest.mark.parametrize("since", ["an update", "a deletion", "a rebuild"])
def test_a_worker_that_was_frozen_undoes_nothing(source, store, mirror, worker, since):
    source.put(1, state="old")
    stale = mirror.load().next(cursor="0.8")
    source.delete(1) if since == "a deletion" else source.put(1, state="new")
    if since == "a rebuild":
        worker().rebuild()
    worker().catch_up()
    with pytest.raises(Conflict):
        mirror.destination.apply([Record("t", "1", {"state": "old"})], stale)
    assert (store.seen(), mirror.load().cursor) == (source.records, "0.9")


def test_a_frozen_worker_cannot_finish_anothers_rebuild(source, store, mirror, worker):
    old = source.records
    source.restore(*range(10, 20))
    mirror.step()
    stale = mirror.load().next(is_rebuilding=False)
    (other := worker()).rebuild()
    other.step()
    with pytest.raises(Conflict):
        mirror.destination.finish_rebuild(stale)
    assert store.seen() == old


@built_in
def test_two_workers_under_writes_and_epochs(source, store, worker):
    dice, stop = random.Random(1), threading.Event()
    # OpenSearch answers 503 for an index that the other worker is deleting.
    expected = [Unavailable] if isinstance(store, OpenSearchStore) else []

    def work(mirror):
        while not stop.wait(0.002):
            with suppress(*expected):
                mirror.step()
        connections.close_all()

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, worker()) for _ in range(2)]
        try:
            for round in range(6):
                if round % 2:
                    source.restore(*dice.sample(range(12), 8))
                for _ in range(12):
                    dice.choice([source.put, source.put, source.delete])(dice.randrange(12))
                eventually(
                    lambda: store.seen() == source.records or any(it.done() for it in workers)
                )
        finally:
            stop.set()
    for it in workers:
        it.result()
    worker().catch_up()
    assert store.seen() == source.records


@built_in
@pytest.mark.parametrize("is_rebuilding", [False, True])
def test_a_refused_record_is_named_until_it_is_mended(source, store, mirror, is_rebuilding):
    store.refuse_text()
    if is_rebuilding:
        mirror.rebuild()
    source.put("bad", n="private text")
    source.put(*range(10, 17))
    for _ in range(2):
        with pytest.raises(Refused, match="'t:bad'") as refused:
            mirror.catch_up()
    assert (list(refused.value.reasons), "private" in str(refused.value)) == ([("t", "bad")], False)
    source.put("bad", n=1)
    mirror.catch_up()
    assert store.seen() == source.records


@built_in
@pytest.mark.parametrize("is_rebuilding", [False, True])
def test_a_refused_record_can_be_set_aside(source, store, mirror, is_rebuilding):
    store.refuse_text()
    if is_rebuilding:
        mirror.rebuild()
    source.put(8)
    expected = source.records
    source.put("bad", n="text")
    mirror.refusals = SetAside()
    mirror.catch_up()
    assert (store.seen(), mirror.refusals.keys) == (expected, {("t", "bad")})


@any_data
@pytest.mark.parametrize("is_rebuilding", [False, True])
def test_odd_values_arrive_exactly_or_are_refused(source, store, mirror, is_rebuilding, request):
    kind = request.node.callspec.params["store"]
    if kind == "opensearch":
        store.template(mappings={"dynamic": False})
        store.call("PUT", f"/{store.name}/_mapping", {"dynamic": False})
    source.limit = 20
    source.put("numbers", big=10**40 + 1, low=-(2**63) - 1, high=2**64 - 1, small=1e-7)
    source.put("nul", text="a\0b")
    source.put("a\0b", long := "".join(random.Random(1).choices("abcdefgh", k=9000)))
    if is_rebuilding:
        mirror.rebuild()
    bad = {"postgresql": {"nul", "a\0b", long}, "opensearch": {long}}.get(kind, set())
    mirror.refusals = SetAside()
    mirror.catch_up()
    skipped = set(mirror.refusals.keys)
    assert {id for _, id in skipped} == bad
    assert store.seen() == {key: it for key, it in source.records.items() if key not in skipped}
    source.delete(*bad)
    mirror.catch_up()
    assert {it.key: it.data for it in mirror.destination.records()} == source.records


def test_a_copy_of_another_feed_is_left_alone_unless_a_rebuild_is_asked_for(source, store, mirror):
    source.source, old = "another", source.records
    source.put(9)
    with pytest.raises(ClientError, match="mirrors 'a feed', not 'another'"):
        mirror.step()
    assert store.seen() == old
    mirror.rebuild()
    mirror.catch_up()
    assert store.seen() == source.records


@on_a_server
def test_a_full_destination_loses_nothing(source, store, mirror):
    source.put(1, 9)
    with store.full(), pytest.raises(Unavailable):
        mirror.step()
    mirror.catch_up()
    assert store.seen() == source.records


@on_a_server
def test_a_server_that_is_down_or_slow_and_no_password_shows(source, store, worker, caplog):
    caplog.set_level("DEBUG")
    url = urlsplit(store.target)

    def at(port):
        login = f"{url.username or 'ann'}:{url.password or 's%40secret'}"
        return url._replace(netloc=f"{login}@127.0.0.1:{port}").geturl()

    with pytest.raises(Unavailable, match=r"127\.0\.0\.1") as down:
        worker(at(free_port())).step()
    with Relay(url.port) as relay:
        (mirror := worker(at(relay.port))).step()
        for connection in relay.open:
            connection.shutdown(2)
        relay.delay = 0.002
        with suppress(Unavailable):
            mirror.step()
        mirror.catch_up()
        assert store.seen() == source.records
        assert "secret" not in f"{down.value}{caplog.text}{mirror.destination}{mirror.load()}"
        mirror.destination.close()


@pytest.mark.stores("sqlite", "postgresql", "opensearch")
def test_the_command_through_kills_and_then_check_and_repair(source, store):
    source.limit, dice = 5, random.Random(1)
    with served(source) as url:
        command = [sys.executable, "-m", "changes", "mirror", url, store.target]
        options = {"cwd": ROOT, "env": clean_environment(NO_PROXY="*"), "text": True}

        def run(option):
            done = subprocess.run([*command, option], capture_output=True, **options)
            return done.returncode, list(map(json.loads, done.stdout.splitlines()))

        assert run("--once") == (0, [])
        old = source.records
        source.restore(*range(3, 100))
        for _ in range(3):
            reads = threading.Semaphore(0)
            source.before_read = lambda cursor, reads=reads: reads.release()
            with subprocess.Popen(command, **options) as process:
                try:
                    # The next page is asked for while the last is being written.
                    assert all(reads.acquire(timeout=60) for _ in range(dice.randint(2, 4)))
                finally:
                    process.kill()
            assert store.seen() in (old, source.records)
        assert (run("--once"), store.seen()) == ((0, []), source.records)
        store.write(50, {"wrong": 1})
        named = [{"type": "t", "id": "50", "problem": "different"}]
        assert [run(it) for it in ("--check", "--repair", "--check")] == [
            (1, named),
            (0, named),
            (0, []),
        ]


@pytest.mark.stores("own")
@pytest.mark.parametrize("outages", [2, http_pages.ATTEMPTS_WHEN_ONCE])
def test_once_outlasts_an_outage_but_not_for_ever(source, store, monkeypatch, outages):
    def apply(*given, real=store.target.apply):
        if len(pauses) < outages:
            raise Unavailable("Down.")
        real(*given)

    monkeypatch.setattr(http_pages, "time", SimpleNamespace(sleep=(pauses := []).append))
    store.target.apply = apply
    with served(source) as url, suppress(Unavailable):
        feedsite.client.mirror(url, store.target, once=True)
    assert (store.seen(), len(pauses)) == ((source.records, 2) if outages == 2 else ({}, 6))


@any_data
def test_a_withdrawal_drops_its_notes_reports(shared_node, store):
    def report(note):
        body = {"revision": note["revision"], "outcome": "flag", "evidence": "Because."}
        shared_node.http.post(f"/notes/{note['id']}/reports", json=body, headers=other)

    given = f"{shared_node.url}/changes", store.target
    auth, other = shared_node.register(), shared_node.register()
    report(note := shared_node.post(auth))
    feedsite.client.mirror(*given, once=True)
    assert store.seen() == (before := board(shared_node))
    shared_node.http.post(f"/notes/{note['id']}/withdraw", headers=auth)
    found = feedsite.client.check(*given)
    assert (found.differences, found.pending) == (0, 2)
    feedsite.client.mirror(*given, once=True)
    assert (store.seen(), len(store.seen())) == (board(shared_node), len(before) - 2)
