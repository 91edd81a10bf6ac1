import pytest
from rest_framework.permissions import AllowAny

from changes import install
from changes.feeds import Feed, registry
from changes.install import migrating
from changes.tracking import hints


@pytest.fixture
def declare(db):
    """Puts a feed on a model for one test. The rollback or flush after it removes the triggers."""
    before = dict(registry)

    def declare(model, describe, *, scopes=(), snapshot=False, retention=None, **options):
        shape = {"scopes": scopes, "snapshot": snapshot, "retention": retention}
        feed = Feed(f"feed{len(registry)}", permission_classes=[AllowAny], **shape)
        feed.track(model, **options)(describe)
        install.after_migrate("default")
        return feed

    yield declare
    registry.clear()
    registry.update(before)


@pytest.fixture(autouse=True)
def after_a_failed_migrate():
    yield
    hints.state.paused = False
    migrating.stop_watching()


@pytest.fixture
def connect(request):
    def connect(signal, sender, receiver):
        signal.connect(receiver, sender, weak=False)
        request.addfinalizer(lambda: signal.disconnect(receiver, sender))

    return connect
