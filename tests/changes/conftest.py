from dataclasses import replace

import pytest
from django.db.models.signals import post_delete, post_save, pre_delete
from rest_framework.permissions import AllowAny

from changes import install
from changes.feeds import Feed, declared, family, registry
from changes.install import execute_wrappers
from changes.pipeline import signals
from tests.shop.feeds import orders


@pytest.fixture
def declare(db):
    """Puts a feed on a model for one test. The rollback or flush after it removes the triggers."""
    before = dict(registry)

    def declare(model, describe, *, scopes=(), snapshot=False, retention=None, **options):
        shape = {"scopes": scopes, "snapshot": snapshot, "retention": retention}
        shape |= {it: options.pop(it) for it in ("scope_for", "around", "audit") if it in options}
        feed = Feed(f"feed{len(registry)}", permission_classes=[AllowAny], **shape)
        feed.track(model, **options)(describe)
        install.after_migrate("default")
        return feed

    yield declare
    registry.clear()
    registry.update(before)


@pytest.fixture
def publish(declare):
    """The same, with `publish`. The feed has each scope that is named."""

    def publish(model, *fields, snapshot=True, scope_for=None, retention=None, **options):
        shape = {"scopes": list(options.get("scopes", ())), "scope_for": scope_for}
        shape |= {"snapshot": snapshot, "retention": retention}
        feed = Feed(f"feed{len(registry)}", permission_classes=[AllowAny], **shape)
        feed.publish(model, fields or None, **options)
        install.after_migrate("default")
        return feed

    return publish


@pytest.fixture
def in_transaction(monkeypatch):
    """The feed of orders describes saves and deletes by signals."""
    source = replace(orders.sources[0], in_transaction=True)
    monkeypatch.setattr(orders, "sources", [source])
    declared.send(Feed, source=source)


@pytest.fixture(autouse=True)
def no_signal_outlives_its_test():
    before = set(signals._tracked)
    yield
    for model in signals._tracked - before:
        signals._tracked.remove(model)
        for sender in family(model):
            post_save.disconnect(signals._saved, sender)
            pre_delete.disconnect(signals._deleting, sender)
            post_delete.disconnect(signals._deleted, sender)


@pytest.fixture(autouse=True)
def after_a_failed_migrate():
    yield

    execute_wrappers.stop_watching()


@pytest.fixture
def connect(request):
    def connect(signal, sender, receiver):
        signal.connect(receiver, sender, weak=False)
        request.addfinalizer(lambda: signal.disconnect(receiver, sender))

    return connect
