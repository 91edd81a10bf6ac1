import pytest

from changes.client.connections import silence
from changes.recovery import state
from changes.recovery.state import redis
from tests.subscriptions.conftest import (  # noqa: F401
    feed,
    gate,
    no_declaration_outlives_its_test,
    start_runner,
)


@pytest.fixture
def impatient(monkeypatch):
    """A silent connection is given up within a second or two."""
    monkeypatch.setattr(silence, "SILENT_SECONDS", 0.2)
    monkeypatch.setattr(silence, "RECHECK_SECONDS", 0.2)


@pytest.fixture
def use_redis(settings, monkeypatch):
    """Call it with a port. A busy machine does not make that server look down."""
    monkeypatch.setattr(redis, "TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(redis, "REST_SECONDS", 0)
    state._redis.cache_clear()

    def use(port):
        settings.CHANGES_STATE_URL = f"redis://127.0.0.1:{port}/0"
        return state.store()

    return use
