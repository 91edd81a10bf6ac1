"""`--check` names what differs and nothing else, and `--repair` mends it."""

import random
import sqlite3
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from changes.client import Page, Unavailable, compare, comparison


def differences(mirror, **options):
    found = []
    report = compare(mirror, on_difference=found.append, **options)
    assert report.differences == len(found)
    return {id: problem for _, id, problem in found}


def test_it_names_each_difference_and_repair_mends_them(source, store, mirror, monkeypatch):
    monkeypatch.setattr(comparison, "REPAIR_BATCH", 2)
    source.put(7, big=1e22, zero=-0.0, nested={"bb": [1.0], "c": None}, flag=True)
    source.put(8, one=1)
    source.put(9)
    mirror.catch_up()
    source.put(1)
    mirror.catch_up()
    assert differences(mirror) == {}
    store.remove(3)
    store.write(8, {"one": 2})
    store.write("x", {})
    expected, build = {"3": "missing", "8": "different", "x": "extra"}, mirror.load().build
    assert differences(mirror) == differences(mirror, repair=True) == expected
    assert (differences(mirror), store.seen().keys()) == ({}, source.records.keys())
    assert mirror.load().build == build


@pytest.mark.stores("sqlite")
def test_true_is_not_one_and_text_that_is_not_json_differs(source, store, mirror):
    source.put(1, n=1)
    mirror.catch_up()
    store.write(1, {"n": True})
    store.run("UPDATE records SET data = '{' WHERE id = '2'")
    assert differences(mirror) == {"1": "different", "2": "different"}


@pytest.mark.parametrize("fault", ["empty", "destroy", "epoch"])
def test_repair_rebuilds_a_copy_that_is_lost(source, store, mirror, fault):
    source.restore(*range(7)) if fault == "epoch" else getattr(store, fault)()
    report = compare(mirror)
    assert (report.differences, bool(report.rebuild_reason)) == (7, True)
    compare(mirror, repair=True)
    assert store.seen() == source.records


@pytest.mark.parametrize("is_running", [False, True])
def test_writes_between_its_reads_raise_no_alarm(source, store, mirror, worker, is_running):
    other, dice, reads = worker(), random.Random(2), iter(range(6))

    def write(cursor):
        if next(reads, None) is not None:
            source.before_read = lambda cursor: None
            dice.choice([source.put, source.delete])(dice.choice([0, 1, 2, 8, 9]))
            if is_running:
                other.catch_up()
            source.before_read = write

    source.put(3)
    source.before_read = write
    store.write(5, {})
    assert differences(mirror) == {"5": "different"}


def test_a_repair_does_not_undo_what_the_mirror_has_written_since(source, store, mirror, worker):
    def overtake(difference):
        source.put(3, state="new")
        worker().catch_up()

    store.remove(3)
    compare(mirror, repair=True, on_difference=overtake)
    assert store.seen() == source.records


@pytest.mark.stores("sqlite", "postgresql", "opensearch")
def test_check_and_repair_beside_a_busy_mirror(source, store, mirror, worker):
    stop, dice = threading.Event(), random.Random(3)
    source.limit = 100

    def work():
        while not stop.wait(0.02):
            dice.choice([source.put, source.put, source.delete])(dice.randrange(10, 16))
            mirror.step()

    with ThreadPoolExecutor() as pool:
        working, checker = pool.submit(work), worker()
        try:
            for id in "345":
                assert differences(checker) == {}
                store.write(id, {})
                assert differences(checker, repair=True) == {id: "different"}
        finally:
            stop.set()
    working.result()
    mirror.catch_up()
    assert store.seen() == source.records


@pytest.mark.stores("sqlite")
def test_a_repair_in_several_batches_leaves_the_file_vacuumed(store, mirror, worker, monkeypatch):
    monkeypatch.setattr(comparison, "REPAIR_BATCH", 1)
    store.write("3", {}), store.write("4", {})
    assert compare(worker(), repair=True).differences == 2
    with closing(sqlite3.connect(mirror.destination.path)) as file:
        assert file.execute("SELECT has_traces FROM mirror").fetchall() == [(0,)]


@pytest.mark.stores("own")
def test_a_rebuild_that_nobody_runs_is_named_and_repair_finishes_it(
    source, store, mirror, monkeypatch
):
    monkeypatch.setattr(comparison, "STALLED_SECONDS", 0)
    source.restore(*range(9))
    mirror.step()
    with pytest.raises(Unavailable, match="being rebuilt"):
        compare(mirror)
    assert (differences(mirror, repair=True), store.seen()) == ({}, source.records)


@pytest.mark.stores("sqlite", "postgresql")
def test_its_memory_does_not_grow_with_the_copy(source, store, worker):
    def read(cursor):
        start = 0 if cursor == "snapshot" else int(cursor)
        ids = range(start, min(start + 100, 10_000))
        events = [
            {"record": {"type": "t", "id": str(id)}, "change": "created", "data": "x" * 1000}
            for id in ids
        ]
        return Page(events, str(ids.stop), ids.stop < 10_000)

    source.read = read
    (mirror := worker()).catch_up()
    tracemalloc.start()
    try:
        report, (_, peak) = compare(mirror), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (report.records, report.differences, peak < 4_000_000) == (10_000, 0, True)
