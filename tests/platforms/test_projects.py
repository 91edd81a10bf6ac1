"""Projects whose tests or app names are out of the ordinary."""

import pytest

from tests.support.project import manual

TESTS = """# shop/tests.py
from django.contrib.auth.models import User
from django.test import TransactionTestCase
from changes.testing import events
from shop.feeds import orders
from shop.models import Order

class Whole(TransactionTestCase):
    def test_an_order_gives_an_event(self):
        Order.objects.create(customer=User.objects.create(username="ann"))
        self.assertEqual(len(events(orders)), 1)

    test_and_after_a_flush = test_an_order_gives_an_event

class Limited(Whole):
    available_apps = ["django.contrib.auth", "django.contrib.contenttypes", "shop", "changes"]

class Other(Whole):
    pass
"""
SECOND_FEED = """# shop/feeds.py
from changes.feeds import Change
orders = Feed("second", permission_classes=[IsAuthenticated])
orders.track(Order)(lambda order, change: Change(change))
"""


@pytest.fixture
def shop(project):
    project.add([*manual(), TESTS])
    project.configure("DATABASES['default'].setdefault('TEST', {})")
    if not project.database_url:
        project.configure("DATABASES['default']['TEST']['NAME'] = str(BASE_DIR / 'test.db')")
    project.run("makemigrations", "shop")
    return project


def test_available_apps_leaves_the_feeds_for_the_next_test(shop):
    assert "Ran 6 tests" in shop.run("test", "--no-input").stderr


def test_kept_clones_follow_a_changed_declaration(shop):
    shop.run("test", "--keepdb", "--parallel", 2)
    try:
        shop.add([SECOND_FEED])
        assert "Ran 6 tests" in shop.run("test", "--keepdb", "--parallel", 2).stderr
    finally:
        shop.run("test", "--no-input", "--parallel", 2, "-k", "flush")


@pytest.mark.portable
def test_an_app_that_hides_a_library_of_the_driver_is_named(shop):
    (shop.folder / "events").mkdir(), (shop.folder / "events/__init__.py").touch()
    shop.append("shop/feeds.py", "orders.mirror('search', 'opensearch+http://127.0.0.1:1/orders')")
    assert "an app named 'events'" in shop.run("check", check=False).stderr
