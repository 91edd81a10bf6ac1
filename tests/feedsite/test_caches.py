"""The caches under django-ratelimit keep Django's contract, also in batches and when they fail."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.cache import caches

from feedsite import config
from feedsite.web.caches import fallback
from feedsite.web.caches.batching import together
from feedsite.web.throttling import spend_each
from tests.support.services import redis_cluster, redis_server


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as port:
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture(params=["Redis", "limits.sqlite3", "default"])
def store(request, limits, settings, tmp_path, monkeypatch):
    """The alias of the store that counts. A busy machine does not make it slow."""
    monkeypatch.setattr(fallback, "SLOW_SECONDS", 60)
    monkeypatch.setattr("feedsite.web.caches.redis.TIMEOUT", 60)
    url = request.getfixturevalue("redis_url") if request.param == "Redis" else ""
    configured = config.caches(tmp_path, url)
    if request.param == "default":
        configured["limits"]["LOCATION"] = ["default"]
    settings.CACHES = configured
    settings.RATE_LIMITS = {"reads": "3/m"}
    caches["default"].clear()
    caches[request.param].clear()
    return request.param


def allowed(clients):
    return [refusal is None for refusal in spend_each(clients, "reads")]


@pytest.mark.parametrize("directly", [True, False])
def test_the_contract(store, directly):
    cache = caches[store if directly else "limits"]
    assert (cache.add("a", 1), cache.add("a", 5), cache.get("a")) == (True, False, 1)
    assert (cache.incr("a"), cache.incr("a", 10), cache.decr("a", 12)) == (2, 12, 0)
    with pytest.raises(ValueError, match="not found"):
        cache.incr("b")
    assert cache.get("b", "none") == "none"

    assert cache.add("b", {"any": [True]}, timeout=None)
    assert cache.get_many(["a", "b", "c"]) == {"a": 0, "b": {"any": [True]}}
    assert cache.get("b", version=2) is None
    assert (cache.delete("b"), cache.delete("b"), cache.touch("b")) == (True, False, False)

    assert cache.touch("a", 0)
    assert (cache.has_key("a"), cache.add("a", 7, 0), cache.add("a", 8)) == (False, True, True)
    cache.set("a", None)
    assert cache.get("a", "none") is None
    cache.clear()
    assert not cache.has_key("a")
    assert not any(state.down_until for state in fallback.health.values())


def test_counts_expire_in_redis(limits, settings, tmp_path, redis_url):
    settings.CACHES = config.caches(tmp_path, redis_url)
    (redis := caches["Redis"]).clear()
    assert redis.add_many([("a", 1, 65, None)]) == [True]
    assert redis.incr_many([("a", 1, None), ("b", 1, None)]) == [2, None]
    [key] = redis.client.server.keys()
    assert 0 < redis.client.server.ttl(key) <= 65


def test_of_readers_counted_together_the_first_are_served(store):
    assert allowed("a") == [True]
    assert allowed("ababab") == [True, True, True, True, False, True]
    assert allowed("bc") == [False, True]
    assert not any(state.down_until for state in fallback.health.values())


def test_threads_with_connections_of_their_own_count_exactly(store, settings):
    settings.RATE_LIMITS = {"reads": "5/m"}
    rounds = [[f"{n}a", f"{n}b", f"{n}a"] for n in range(50) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(allowed, rounds))
    served = Counter()
    for clients, answer in zip(rounds, answers, strict=True):
        served.update(client for client, ok in zip(clients, answer, strict=True) if ok)
    assert list(served.values()) == [5] * 100


def test_many_addresses_cost_two_round_trips(limits, settings, tmp_path, redis_url, monkeypatch):
    monkeypatch.setattr("feedsite.web.caches.redis.TIMEOUT", 60)
    settings.CACHES = config.caches(tmp_path, redis_url)
    (redis := caches["Redis"].client.server).flushdb()
    redis.config_resetstat()
    assert all(allowed([f"192.0.2.{n % 50}" for n in range(150)]))
    assert redis.info("commandstats")["cmdstat_eval"]["calls"] == 2


def test_a_redis_cluster_counts(limits, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(fallback, "SLOW_SECONDS", 60)
    monkeypatch.setattr("feedsite.web.caches.redis.TIMEOUT", 60)
    settings.RATE_LIMITS = {"reads": "1/m"}
    with redis_cluster(tmp_path) as (port, _):
        settings.CACHES = config.caches(tmp_path, f"redis://127.0.0.1:{port}")
        assert allowed("abcab") == [True, True, True, False, False]
    assert not any(state.down_until for state in fallback.health.values())


def test_a_store_that_fails_between_add_and_incr_lets_nobody_through_uncounted(limits, settings):
    settings.RATE_LIMITS = {"reads": "2/m"}
    caches["default"].clear()
    assert allowed("ab") == [True, True]
    file = caches["limits.sqlite3"].thread.db
    file.execute("CREATE TRIGGER full BEFORE UPDATE ON entry BEGIN SELECT raise(FAIL, 'full'); END")
    assert allowed("aaab") == [True, True, False, True]


def test_an_error_in_one_call_reaches_the_caller_of_together(limits):
    cache = caches["limits"]
    cache.set("here", 1)
    with pytest.raises(ValueError, match="absent"):
        together(cache.incr, ["here", "absent", "here"])
