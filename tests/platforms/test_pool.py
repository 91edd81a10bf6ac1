"""The pool's turns, and how it tells a silent connection from a slow statement."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest

from changes.client.connections import Lane, Pool, pool, silence
from tests.support.api import postgres_only
from tests.support.environment import POSTGRES_URL
from tests.support.services import Relay
from tests.support.waiting import eventually, in_thread

pytestmark = postgres_only


def connector(url=POSTGRES_URL, **options):
    return lambda own: psycopg.connect(url, autocommit=True, **options | own)


@pytest.fixture
def five():
    """It lends four, and keeps one for its probe."""
    yield (it := Pool(lambda: 5))
    for owner in list(it.lent):
        it.give_back(owner)
    it.close_idle()


@pytest.fixture
def relay():
    with Relay(urlsplit(POSTGRES_URL).port) as relay:
        yield relay


def test_a_connection_is_used_again_unless_it_is_unfit(five):
    first = five.take("a", connector())
    five.give_back("a")
    assert five.take("b", connector()) is first
    first.execute("BEGIN"), five.give_back("b")
    second = five.take("c", connector())
    assert second is not first
    assert first.closed

    other = five.take("d", connector())
    five.give_back("c")
    other.execute("SELECT pg_terminate_backend(%s, 30000)", [second.info.backend_pid])
    assert five.take("e", connector()).execute("SELECT 1").fetchone() == (1,)


def test_functions_get_half_and_a_renewal_goes_first(five):
    with ThreadPoolExecutor(3) as threads:

        def ask(owner, lane):
            waiting = len(five.waiting)
            future = threads.submit(five.take, owner, connector(), lane)
            eventually(lambda: len(five.waiting) > waiting)
            return future

        five.take(1, connector(), Lane.FUNCTION), five.take(2, connector(), Lane.FUNCTION)
        function = ask("function", Lane.FUNCTION)
        five.take(3, connector()), five.take(4, connector())
        usual, urgent = ask("usual", Lane.USUAL), ask("urgent", Lane.URGENT)
        for done, next, future in [
            (3, "urgent", urgent),
            (4, "usual", usual),
            (1, "function", function),
        ]:
            assert next not in five.lent
            five.give_back(done), future.result(30)
            assert len(five.lent) == 4


def test_a_wait_has_a_deadline_and_a_failure_to_connect_costs_no_turn(five, monkeypatch):
    monkeypatch.setattr(pool, "WAIT_SECONDS", 0.01)
    for owner in range(4):
        with pytest.raises(psycopg.OperationalError):
            five.take("unlucky", connector(dbname="missing"))
        five.take(owner, connector())
    with pytest.raises(TimeoutError, match="All 5"):
        five.take("late", connector())
    assert five.waiting == []


def test_a_hanging_owner_loses_its_connection_and_its_turn(five):
    driver = five.take("hangs", connector())
    five.revoke("hangs")
    assert five.lent == {}
    with pytest.raises(psycopg.OperationalError):
        driver.execute("SELECT 1")


def test_a_silent_connection_is_given_up_with_the_idle_ones(five, relay, impatient):
    busy, idle = (five.take(it, connector(port=relay.port)) for it in ("busy", "idle"))
    five.give_back("idle"), relay.mute_all()
    with pytest.raises(psycopg.OperationalError, match="silent"):
        busy.execute("SELECT 1")
    assert busy.closed
    assert idle.closed


def test_so_is_one_whose_server_cannot_be_reached(five, relay, impatient, monkeypatch):
    monkeypatch.setattr(silence, "PROBE_SECONDS", 2)
    monkeypatch.setattr(silence, "LONGEST_SILENCE_SECONDS", 0.3)
    driver = five.take("it", connector(port=relay.port))
    relay.mute_all(), relay.shutdown(), relay.server_close()
    with pytest.raises(psycopg.OperationalError, match="silent"):
        driver.execute("SELECT 1")


def test_a_slow_statement_goes_on_while_the_server_takes_no_new_connection(five, relay, impatient):
    driver = five.take("it", connector(port=relay.port))
    relay.shutdown(), relay.server_close()
    assert driver.execute("SELECT 1 FROM pg_sleep(1)").fetchone() == (1,)


def test_work_that_may_hang_leaves_a_connection_for_renewals(monkeypatch):
    monkeypatch.setattr(pool, "WAIT_SECONDS", 0.01)
    (three := Pool(lambda: 3)).take("function", connector(), Lane.FUNCTION)
    with pytest.raises(TimeoutError):
        three.take("retry", connector(), Lane.SLOW)
    three.take("renewal", connector(), Lane.URGENT)
    three.give_back("function"), three.give_back("renewal"), three.close_idle()


def test_a_slow_statement_goes_on_also_behind_pgbouncer(five, server, impatient):
    with server.pooler() as pooled:
        for url in (server.url, pooled):
            driver = five.take(url, connector(url, prepare_threshold=None))
            # Behind a pooler, it is known by when it began.
            driver.execute("SELECT 1")
            asked_at = five.probe.asked_at
            assert driver.execute("SELECT 1 FROM pg_sleep(1)").fetchone() == (1,)
            assert five.probe.asked_at > asked_at


@pytest.mark.parametrize("name", [None, "shared"])
def test_behind_pgbouncer_another_session_that_waits_does_not_hide_the_silence(
    five, server, impatient, monkeypatch, name
):
    if name:
        monkeypatch.setattr(silence, "LONGEST_LOCK_WAIT_SECONDS", 0.3)
    lock, options = "SELECT pg_advisory_xact_lock(1)", {"application_name": name}
    with server.pooler() as pooled, Relay(urlsplit(pooled).port) as relay:
        lost = five.take("lost", connector(pooled, port=relay.port, **options))
        lost.execute("BEGIN"), lost.execute(lock), relay.mute_all()
        with psycopg.connect(pooled, autocommit=True, **options) as application:
            waiting = in_thread(application.execute, f"SET lock_timeout = '20s'; {lock}")
            with pytest.raises(psycopg.OperationalError, match="silent"):
                lost.execute("SELECT 1")
            relay.drop_muted(), waiting.result()


def test_a_long_wait_for_a_lock_is_cancelled(five, impatient, monkeypatch):
    monkeypatch.setattr(silence, "LONGEST_LOCK_WAIT_SECONDS", 0.3)
    holder, waiter = (five.take(it, connector()) for it in ("holder", "waiter"))
    lock = f"SELECT pg_advisory_lock({holder.info.backend_pid})"
    holder.execute(lock)
    with pytest.raises(psycopg.errors.QueryCanceled):
        waiter.execute(lock)
