"""What only OpenSearch needs, since it has no transactions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import opensearchpy
import pytest

import changes.client
from changes.client import ClientError, Conflict, Refused, Unavailable, compare
from tests.support.stores import SetAside

pytestmark = pytest.mark.stores("opensearch")


class Killed(BaseException):
    pass


def intercept(mirror, function):
    """`function(send, method, path)` handles each request, and `send()` makes it."""
    transport = mirror.destination.client.transport
    real = transport.perform_request
    transport.perform_request = lambda method, path, **rest: function(
        lambda: real(method, path, **rest), method, path
    )


def hold_back(mirror, ending):
    """The first such request times out. The list that is returned gets a way to send it late."""
    held = []

    def handle(send, method, path):
        if held or not path.endswith(ending):
            return send()
        held.append(send)
        raise opensearchpy.ConnectionTimeout("TIMEOUT", "timed out", None)

    intercept(mirror, handle)
    return held


def test_a_kill_after_each_write_of_a_rebuild(source, store, mirror, worker):
    source.limit = 2
    for survived in count():
        old, writes = source.records, count()
        source.restore(survived, "a", "b")

        def handle(send, method, path, writes=writes, survived=survived):
            answer = send()
            if method != "GET" and not path.endswith("_mget") and next(writes) == survived:
                raise Killed
            return answer

        intercept(doomed := worker(), handle)
        try:
            doomed.catch_up()
            break
        except Killed:
            assert store.seen() in (old, source.records)
        mirror.catch_up()
        assert (store.seen(), len(store.indexes())) == (source.records, 1)
    assert survived > 8


@pytest.mark.parametrize("late", ["put", "delete"])
@pytest.mark.parametrize("has_rebuilt", [False, True])
def test_a_late_request_undoes_nothing_when_tombstones_have_expired(
    source, store, mirror, late, has_rebuilt
):
    store.call("PUT", f"/{store.name}/_settings", {"gc_deletes": "0s"})
    held = hold_back(mirror, "_bulk")
    getattr(source, late)(3)
    with pytest.raises(Unavailable):
        mirror.step()
    source.delete(3) if late == "put" else source.put(3)
    if has_rebuilt:
        mirror.rebuild()
    mirror.catch_up()
    store.seen()
    held[0]()
    assert (store.seen(), len(store.indexes())) == (source.records, 1)


def test_a_request_that_was_already_past_its_alias_undoes_nothing(source, store, mirror):
    held = hold_back(mirror, "_bulk")
    [(index, found)] = store.call("GET", f"/_alias/{store.name}-writer-*").items()
    source.put(3, 4)
    with pytest.raises(Unavailable):
        mirror.step()
    source.put(3)
    mirror.catch_up()
    store.call("PUT", f"/{index}/_alias/{next(iter(found['aliases']))}")
    held[0]()
    assert store.seen() == source.records


def test_a_request_that_landed_unanswered_does_not_block_a_newer_state(source, store, mirror):
    held = hold_back(mirror, "_bulk")
    source.put(3)
    with pytest.raises(Unavailable):
        mirror.step()
    held[0]()
    source.put(3)
    mirror.catch_up()
    assert store.seen() == source.records


def test_a_first_page_that_landed_unanswered_is_not_kept(source, store, worker):
    held = hold_back(mirror := worker(), "_bulk")
    with pytest.raises(Unavailable):
        mirror.step()
    held[0]()
    source.delete(1)
    mirror.catch_up()
    assert (store.seen(), len(store.indexes())) == (source.records, 1)


def test_an_index_that_is_being_given_up_cannot_go_live(source, store, mirror, worker):
    held, old = hold_back(mirror, "_aliases"), source.records
    source.restore(1)
    with pytest.raises(Unavailable):
        mirror.step()

    def handle(send, method, path):
        if method == "DELETE" and "_doc" not in path:
            with pytest.raises(opensearchpy.NotFoundError):
                held[0]()
        return send()

    intercept(other := worker(), handle)
    other.rebuild()
    assert store.seen() == old


def test_no_search_fails_while_rebuilds_replace_the_index(source, store, mirror):
    stop = threading.Event()

    def search():
        found = set()
        while not stop.is_set():
            found.add(store.call("GET", f"/{store.name}/_count")["count"])
        return found

    store.seen()
    with ThreadPoolExecutor() as pool:
        searches = [pool.submit(search) for _ in range(2)]
        try:
            for _ in range(5):
                mirror.rebuild()
                mirror.catch_up()
        finally:
            stop.set()
    assert [it.result() for it in searches] == [{len(source.records)}] * 2


def test_a_replaced_index_stays_until_its_searches_have_ended(source, store, mirror):
    store.seen()
    scroll = {
        "scroll_id": store.call("GET", f"/{store.name}/_search?size=1&scroll=1m")["_scroll_id"]
    }
    asked, rest = count(), []

    def handle(send, method, path):
        if "_stats" in path and next(asked) == 2:
            rest.extend(store.call("POST", "/_search/scroll", scroll)["hits"]["hits"])
        return send()

    intercept(mirror, handle)
    mirror.rebuild()
    mirror.catch_up()
    assert (len(rest), len(store.indexes())) == (1, 1)


def test_a_replaced_index_is_not_taken_for_a_rebuild(source, store, mirror, worker):
    held = hold_back(mirror, "_stats/search")
    source.restore(1, "a")
    with pytest.raises(Unavailable):
        mirror.catch_up()
    assert (len(held), store.seen(), len(store.indexes())) == (1, source.records, 2)
    assert worker().load().is_rebuilding
    source.put(2)
    worker().catch_up()
    assert (store.seen(), len(store.indexes())) == (source.records, 1)


def test_a_failed_checkpoint_of_a_second_worker_is_a_conflict(source, store, mirror, worker):
    (other := worker()).load()
    stale = mirror.load().next(cursor="0.7")
    source.put(1)
    mirror.catch_up()
    with pytest.raises(Conflict):
        other.destination.apply([], stale)
    source.put(2)
    assert (mirror.catch_up().cursor, store.seen()) == ("0.9", source.records)


def test_a_page_that_is_split_among_requests_names_the_right_record(
    source, store, mirror, monkeypatch
):
    monkeypatch.setattr("changes.client.destinations.opensearch.bulk.SMALLEST_BULK", 2)
    store.refuse_text()
    source.limit = 20
    source.delete(1, 2, 3)
    source.put(*range(10, 16))
    source.put(14, n="text")
    with pytest.raises(Refused) as refused:
        mirror.step()
    assert list(refused.value.reasons) == [("t", "14")]
    source.put(14)
    mirror.step()
    assert store.seen() == source.records


def test_the_template_counts_and_the_cursor_is_not_seen(source, store, worker):
    mappings = {"dynamic": "strict", "properties": {"at": {"type": "keyword"}}}
    store.template(mappings=mappings, settings={"refresh_interval": "7s", "number_of_shards": 2})

    def refresh_interval():
        [index] = store.call("GET", f"/{store.name}-*/_settings").values()
        return index["settings"]["index"]["refresh_interval"]

    (mirror := worker()).step()
    assert refresh_interval() == "-1"
    mirror.catch_up()
    assert (refresh_interval(), store.call("GET", f"/{store.name}/_count")["count"]) == ("7s", 7)
    source.put(9)
    mirror.catch_up()
    mirror.destination.close()
    assert store.call("GET", f"/{store.name}/_count?q=at:7")["count"] == 1
    store.call("DELETE", f"/{store.name}/_doc/feedsite_mirror")
    assert mirror.step().is_rebuilding


def test_a_restored_index_is_rebuilt_since_its_shards_may_be_of_different_moments(store, mirror):
    store.back_up()
    store.restore()
    assert "restored" in mirror.step().rebuild_reason


def test_other_programs_indexes_stay_and_their_documents_are_extra(source, store, worker):
    store.call("PUT", f"/{store.name}-theirs", {"aliases": {store.name: {}}})
    with pytest.raises(ClientError, match="which no mirror made"):
        worker().step()
    store.drop()
    (mirror := worker()).catch_up()
    store.call("PUT", f"/{store.name}/_doc/stray", {})
    assert compare(mirror, repair=True).differences == 1
    assert (store.seen(), len(store.indexes())) == (source.records, 2)


def test_a_request_that_is_too_large_is_halved_and_one_record_is_refused(source, store, mirror):
    source.limit, mirror.refusals = 20, SetAside()
    (
        source.put(*range(5), text="x" * 300_000),
        source.put("huge", text="x" * 2**20),
        source.delete(6),
    )
    mirror.catch_up()
    assert mirror.refusals.keys == {("t", "huge")}
    assert store.seen().keys() == source.records.keys() - mirror.refusals.keys


def pipeline(store, *processors):
    store.call("PUT", f"/_ingest/pipeline/{store.name}", {"processors": processors})
    return store.name


def test_a_pipeline_may_drop_or_fail_a_record(source, store, worker):
    drop, fail = {"if": "ctx.at == 0 || ctx.n == 1"}, {"if": "ctx.at == 1", "message": "no"}
    store.template(settings={"default_pipeline": pipeline(store, {"drop": drop}, {"fail": fail})})
    (mirror := worker()).refusals = SetAside()
    assert not all(mirror.step().has_more for _ in range(5))
    source.put(2, n=1), mirror.catch_up()
    assert ({id for _, id in store.seen()}, mirror.refusals.keys) == (set("3456"), {("t", "1")})
    assert mirror.step().rebuild_reason == ""


@pytest.mark.parametrize("processor", ["uppercase", "drop"])
def test_a_final_pipeline_works_or_is_named(source, store, worker, processor):
    options = {"field": "text"} if processor == "uppercase" else {}
    store.template(settings={"final_pipeline": pipeline(store, {processor: options})})
    with pytest.raises(ClientError, match="final_pipeline"):
        worker().step()
    pipeline(store, {"set": {"field": "seen", "value": True}})
    worker().catch_up()
    assert store.seen() == {key: it | {"seen": True} for key, it in source.records.items()}


def test_a_users_alias_moves_with_a_rebuild(source, store, mirror):
    alias, only = f"my{store.name}", {"filter": {"term": {"at": 3}}}
    store.call("PUT", f"/{store.indexes()[0]}/_alias/{alias}", only)
    mirror.rebuild(), mirror.catch_up()
    assert store.call("GET", f"/{alias}/_count")["count"] == 1


def test_it_takes_a_projects_own_client(source, store, worker):
    client = opensearchpy.OpenSearch(store.url)
    worker(destination := changes.client.OpenSearch(client, store.name)).catch_up()
    assert (store.seen(), str(destination).endswith(f"/{store.name}")) == (source.records, True)
